"""The encoders of images, texts and recordings: how each is preprocessed, run and pooled."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import gelu, normalize

from recombo.core.files import read_json
from recombo.data.kinds.audio import resample
from recombo.data.pretrained.base import (
    Encoder,
    select_layers,
    silence_transformers,
    wrap_encoder_errors,
)
from recombo.data.pretrained.weights import EncoderSpec, fetch
from recombo.data.projection import COLOR_LAYER, JOINT_LAYER
from recombo.data.schema import Originals

_COLOR_BINS = 8
# These models accept any multiple of their patch size, so small images need little upscaling.
_VARIABLE_SIZE_MODELS = ("dinov2", "dinov2_with_registers")
_MIN_SIDE, _MAX_UPSCALE = 112, 1.3
# The number of images sampled to estimate the median size, and the number in a batch.
_SIZE_SAMPLES, _BATCH_IMAGES = 32, 16
_MAX_WINDOW_TOKENS, _MAX_BATCH_TOKENS = 512, 4096
# The keys of a sentence-transformers pooling module, and the names of their modes.
_POOLING_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_POOLING_MODES |= {"weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken"}
# A window of sound, where the feature extractor states no limit, and the shortest that is encoded.
_WINDOW_SECONDS, _MIN_SECONDS = 30, 0.1


def _load_processor(folder: Path) -> tuple[Any, dict[str, Any]]:
    """Return a model's image processor, if one works without torchvision, and its settings."""
    from transformers.image_processing_base import ImageProcessingMixin
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if timm := read_json(folder / "config.json").get("pretrained_cfg"):
        size = dict(zip(("height", "width"), timm["input_size"][1:], strict=True))
        return None, {"size": size, "image_mean": timm["mean"], "image_std": timm["std"]}
    silence_transformers()
    settings = dict(ImageProcessingMixin.get_image_processor_dict(folder)[0])
    with suppress(ValueError, ImportError):
        loaded = AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)
        if getattr(loaded, "backend", None) == "pil":
            return loaded, settings
    return None, settings


def is_image_text(folder: Path) -> bool:
    """Whether a model maps images and texts into one space, as CLIP and SigLIP do."""
    from transformers import MODEL_MAPPING, AutoConfig

    if "text_config" not in read_json(folder / "config.json"):
        return False
    silence_transformers()
    model_class = MODEL_MAPPING[type(AutoConfig.from_pretrained(folder, trust_remote_code=False))]
    return hasattr(model_class, "get_text_features") and hasattr(model_class, "get_image_features")


class VisionEncoder(Encoder):
    """Pooled features of the whole image, which is resized and never cropped.

    The model's own processor does the rest, such as normalising and ordering the channels. Without
    the option "processor", as in models of format 3, only its mean and deviation are applied.
    """

    default = "facebook/dinov2-small"
    # The default on a GPU, and with a prompt.
    larger = "google/siglip2-base-patch16-224"
    input_names = ("pixel_values",)

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        """Choose the height ("side") and the width, in pixels, that images are resized to."""
        processor, settings = _load_processor(folder)
        settings = processor.to_dict() if processor else settings
        config = read_json(folder / "config.json")
        options = {"is_image_text": True} if is_image_text(folder) else {}
        if patches := settings.get("max_num_patches"):
            # SigLIP 2 takes any grid of this many patches. Its processor would cut them out itself.
            side = settings["patch_size"] * math.isqrt(patches)
            return options | {"side": side, "processor": False}
        is_cropped = settings.get("do_center_crop") is not False and settings.get("crop_size")
        if not (size := is_cropped or settings.get("size") or config.get("image_size")):
            raise ValueError("its preprocessor_config.json does not give the size of an image")
        size = {"shortest_edge": size} if isinstance(size, int) else dict(size)
        height = size.get("height") or min(filter(None, size.values()))
        width = size.get("width") or height
        if config.get("model_type") in _VARIABLE_SIZE_MODELS:
            rows = range(0, len(originals), math.ceil(len(originals) / _SIZE_SAMPLES))
            median_side = np.median([max(originals[row]().size) for row in rows])
            target_side = max(_MIN_SIDE, _MAX_UPSCALE * median_side)
            patch_size = config["patch_size"]
            height = width = min(height, patch_size * round(target_side / patch_size))
        return options | {"side": int(height), "width": int(width), "processor": bool(processor)}

    def _select_submodule(self, model: Any) -> Any:
        # A masked autoencoder would hide random patches, even in evaluation mode.
        if model.config.model_type == "vit_mae":
            model.config.mask_ratio = 0.0
        self._to_joint_space = getattr(model, "visual_projection", nn.Identity()).to(self._device)
        return getattr(model, "vision_model", model)

    def _load_preprocessing(self, folder: Path) -> None:
        processor, settings = _load_processor(folder)
        self._processor = processor if self.spec.options.get("processor") else None
        config = self.network.config
        sizes = getattr(config, "pretrained_cfg", {}).get("input_size", [3])
        self._is_grey = getattr(config, "num_channels", sizes[0]) == 1
        self._mean, self._std = (
            torch.tensor(settings.get(key) or 0.5, device=self._device).view(-1, 1, 1)
            for key in ("image_mean", "image_std")
        )

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height of the network's input."""
        height = self.spec.options["side"]
        return self.spec.options.get("width", height), height

    def resize(self, image: Image.Image) -> Image.Image:
        return image.resize(self.size, Image.Resampling.BICUBIC)

    def _prepare(self, decoded: Any) -> Any:
        return self.resize(decoded)

    def pixel_values(self, images: list[Image.Image]) -> Tensor:
        """Return the network's input, (images, channels, height, width)."""
        mode = "L" if self._is_grey else "RGB"
        arrays = [np.atleast_3d(np.asarray(image.convert(mode))) for image in images]
        if self._processor is None:
            pixels = torch.from_numpy(np.stack(arrays)).to(self._device)
            return (pixels.permute(0, 3, 1, 2) / 255 - self._mean) / self._std
        options = dict.fromkeys(["do_resize", "do_center_crop", "do_convert_rgb"], False)
        inputs = self._processor(
            arrays, input_data_format="channels_last", return_tensors="pt", **options
        )
        return inputs["pixel_values"].to(self._device, torch.float32)

    def run_network(self, pixels: Tensor, **options: Any) -> Any:
        """Return the network's outputs for a result of `pixel_values`."""
        if self.network.config.model_type == "vit_mae":
            # It sorts the patches by this noise, which is random unless it is given.
            n_patches = self.network.embeddings.patch_embeddings.num_patches
            options["noise"] = torch.arange(n_patches).to(pixels).expand(len(pixels), -1)
        if self.network.config.model_type == "siglip2_vision_model":
            side = self.network.config.patch_size
            grid = pixels.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
            patches = grid.flatten(3).flatten(1, 2)
            shapes = torch.tensor([grid.shape[1:3]] * len(grid))
            return self.network(patches, patches.new_ones(patches.shape[:2]), shapes, **options)
        return self.network(pixel_values=pixels, **options)

    def pool_output(self, outputs: Any) -> Tensor:
        """Return the pooled last layer, (images, features)."""
        # The axes of a timm model's last layer differ between architectures.
        if self.network.config.model_type == "timm_wrapper":
            return outputs.pooler_output.float()
        if self.spec.options.get("is_image_text"):
            return torch.cat([outputs.pooler_output, outputs.last_hidden_state.mean(1)], 1).float()
        return _pool(outputs.last_hidden_state.float())

    def _encode_batch(self, prepared: list[Any]) -> Mapping[Any, Tensor]:
        batches = []
        for batch in self.pixel_values(prepared).split(_BATCH_IMAGES):
            outputs = self.run_network(batch, output_hidden_states=True)
            states = select_layers(outputs.hidden_states)
            pooled: dict[Any, Tensor]
            if self.spec.options.get("is_image_text"):
                # The first token may be an ordinary patch, and the model has its own pooling.
                pooled = {layer: state.mean(1) for layer, state in states.items()}
                pooled[JOINT_LAYER] = normalize(self._to_joint_space(outputs.pooler_output).float())
            else:
                pooled = {layer: _pool(state) for layer, state in states.items()}
                pooled[max(states)] = self.pool_output(outputs)
            batches.append(pooled)
        layers = {layer: torch.cat([pooled[layer] for pooled in batches]) for layer in batches[0]}
        colors = np.stack([color_histogram(np.asarray(image)) for image in prepared])
        return {**layers, COLOR_LAYER: torch.from_numpy(colors)}


class TextTower:
    """The text half of an image-text model. A vector times `JOINT_LAYER` is the model's logit."""

    def __init__(self, spec: EncoderSpec, device: str, bf16: bool) -> None:
        from transformers import AutoModel, AutoTokenizer

        folder, _ = fetch(spec.name, spec.revision)
        silence_transformers()
        self._name, self._device, self._bf16 = spec.name, torch.device(device), bf16
        with wrap_encoder_errors(spec.name):
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            options: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False}
            self._model = AutoModel.from_pretrained(folder, dtype=torch.float32, **options).to(
                device
            )

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> np.ndarray:
        # SigLIP was trained on lower case, padded to its full length, and reads the last token.
        length = self._model.config.text_config.max_position_embeddings
        options = {"padding": "max_length", "truncation": True, "max_length": length}
        with (
            wrap_encoder_errors(self._name),
            torch.autocast(self._device.type, torch.bfloat16, self._bf16),
        ):
            tokens = self._tokenizer(
                [text.lower() for text in texts], return_tensors="pt", **options
            )
            vectors = self._model.get_text_features(**tokens.to(self._device)).pooler_output
            return np.asarray((normalize(vectors.float()) * self._model.logit_scale.exp()).cpu())


def _pool(state: Tensor) -> Tensor:
    """Global average pooling for a CNN, or the CLS token and mean patch token for a ViT."""
    if state.ndim == 4:
        return state.mean((2, 3))
    return torch.cat([state[:, 0], state[:, 1:].mean(1)], 1)


def color_histogram(pixels: np.ndarray) -> np.ndarray:
    """The square roots of 512 RGB bins' shares, for (height, width, 3) uint8 pixels.

    Pixels count more towards the centre, where the subject usually is.
    """
    bins = np.ravel_multi_index(
        tuple((pixels // (256 // _COLOR_BINS)).reshape(-1, 3).T), (_COLOR_BINS,) * 3
    )
    weights = np.outer(*(np.hanning(side + 2)[1:-1] for side in pixels.shape[:2])).ravel()
    return np.sqrt(np.bincount(bins, weights, _COLOR_BINS**3) / weights.sum()).astype(np.float32)


class LanguageEncoder(Encoder):
    """Mean and max pooling over the tokens of a text. Long texts are split into windows.

    A sentence-transformers model's prompt starts each window, and in the last layer its own
    pooling takes the place of the mean.
    """

    default = "sentence-transformers/all-mpnet-base-v2"
    input_names = ("input_ids",)
    chunk_rows = 512

    @classmethod
    def options_for(cls, folder: Path, originals: Originals) -> dict[str, Any]:
        """Read the pooling and the default prompt of a sentence-transformers model."""

        def read(name: str) -> Any:
            return read_json(folder / name) if (folder / name).is_file() else {}

        paths = [m["path"] for m in read("modules.json") if m["type"].endswith("Pooling")]
        pooling = read(f"{paths[0]}/config.json") if paths else {}
        modes = [mode for key, mode in _POOLING_MODES.items() if pooling.get(f"pooling_mode_{key}")]
        modes = np.ravel(pooling.get("pooling_mode", modes)).tolist() or ["mean"]
        config = read("config_sentence_transformers.json")
        prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name"), "")
        return {
            "pooling": modes,
            "prompt": prompt,
            "pools_prompt": pooling.get("include_prompt", True),
        }

    def _select_submodule(self, model: Any) -> Any:
        return getattr(model, "text_model", None) or super()._select_submodule(model)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # If the files are missing, transformers builds a tokenizer with an empty vocabulary.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer.json")
        positions = getattr(self.network.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self.network, "embeddings", None), "position_embeddings", None)
        # RoBERTa and its relatives number their positions from after the padding index.
        if (padding_index := getattr(table, "padding_idx", None)) is not None:
            positions -= padding_index + 1
        limits = (_MAX_WINDOW_TOKENS, self.tokenizer.model_max_length, positions)
        self.window_tokens = min(limit for limit in limits if limit > 0)
        # The special tokens before and after a text. Only some tokenizers can make windows.
        bare, whole = self._token_ids("a"), self.tokenizer("a")["input_ids"]
        start = whole.index(bare[0])
        self._before, self._after = whole[:start], whole[start + len(bare) :]
        self._prompt = self._token_ids(self.spec.options.get("prompt", "").rstrip())

    def _token_ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def tokenize(self, text: str) -> list[list[int]]:
        """Return the token ids of each window of a text."""
        prompt, before = self.spec.options.get("prompt", ""), self._before + self._prompt
        ids = self._token_ids(prompt + text or " ")[len(self._prompt) :]
        size = self.window_tokens - len(before) - len(self._after)
        starts = range(0, max(len(ids), 1), size)
        return [before + ids[start : start + size] + self._after or [0] for start in starts]

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Pool (rows, tokens, width) as the model does. `mask` is false at the padding."""
        ranks, rows = mask.cumsum(1) * mask, torch.arange(len(mask), device=mask.device)
        if self._prompt and not self.spec.options["pools_prompt"]:
            mask = ranks > (ranks.amax(1, True) - 1).clamp(max=len(self._before + self._prompt))
        kept = torch.where(mask[:, :, None], states.float(), 0)
        modes = {
            "cls": lambda: states[:, 0].float(),
            "lasttoken": lambda: states[rows, ranks.argmax(1)].float(),
            "max": lambda: kept.masked_fill(~mask[:, :, None], -torch.inf).amax(1),
            "mean": lambda: kept.sum(1) / mask.sum(1, True),
            "weightedmean": lambda: (kept * ranks[:, :, None]).sum(1) / (ranks * mask).sum(1, True),
        }
        chosen = self.spec.options.get("pooling", ["mean"])
        return torch.cat([modes.get(mode, modes["mean"])() for mode in chosen], 1)

    def _encode_batch(self, prepared: list[Any]) -> dict[int, Tensor]:
        # Batch windows of equal length: padding would make features depend on the batch.
        by_length = defaultdict(list)
        for row, text in enumerate(prepared):
            for window in self.tokenize(text):
                by_length[len(window)].append([row, *window])
        parts, owners = defaultdict(list), []
        for length, group in by_length.items():
            for batch in torch.tensor(group).split(max(1, _MAX_BATCH_TOKENS // length)):
                ids = batch[:, 1:].contiguous().to(self._device)
                states = select_layers(self.network(ids, output_hidden_states=True).hidden_states)
                owners += [(row, length) for row in batch[:, 0].tolist()]
                for layer, state in states.items():
                    mask = state.new_ones(state.shape[:2], dtype=torch.bool)
                    pooled = self.pool(state, mask) if layer == max(states) else state.mean(1)
                    parts[layer].append((pooled, state.amax(1)))
        # A text's windows count in proportion to their lengths.
        rows, lengths = torch.tensor(owners, device=self._device).T
        shares = (lengths / rows.bincount(lengths.float())[rows])[:, None]
        features = {}
        for layer, pairs in parts.items():
            means, maxima = map(torch.cat, zip(*pairs, strict=True))
            mean = means.new_zeros(len(prepared), means.shape[1]).index_add(0, rows, shares * means)
            peak = maxima.new_full((len(prepared), maxima.shape[1]), -torch.inf)
            peak.scatter_reduce_(0, rows[:, None].expand_as(maxima), maxima, "amax")
            features[layer] = torch.cat([mean, peak], 1)
        return features


class SpeechEncoder(Encoder):
    """Mean and standard deviation pooling over the frames of a recording of any length."""

    default = "openai/whisper-base"
    input_names = ("input_features", "input_values")
    shared_options = ("sample_rate",)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoFeatureExtractor

        self._extractor = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)

    @property
    def window_samples(self) -> int:
        """The longest stretch of a resampled recording that the network reads at once."""
        seconds = getattr(self._extractor, "chunk_length", None) or _WINDOW_SECONDS
        return int(seconds * self._extractor.sampling_rate)

    def resample(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """Return the waveform at the model's rate."""
        # The dataset's rate comes first: higher frequencies would leak how a recording was made.
        common_rate = min(rate, self.spec.options.get("sample_rate", rate))
        return resample(
            resample(wave, rate, common_rate), common_rate, self._extractor.sampling_rate
        )

    def extract(self, wave: np.ndarray) -> Tensor:
        """Return the network's input for one window: (1, bands, frames) or (1, samples)."""
        rate = self._extractor.sampling_rate
        wave = np.pad(wave, (0, max(0, round(_MIN_SECONDS * rate) - len(wave))))
        with torch.autocast("cpu", enabled=False):
            inputs = self._extractor(
                wave.astype(np.float32), sampling_rate=rate, padding="longest", return_tensors="pt"
            )
        return inputs[self.network.main_input_name]

    def _prepare(self, decoded: Any) -> Any:
        """Encode and pool one recording. Recordings differ in length, so they are not batched."""
        wave = self.resample(*decoded)
        n_windows = math.ceil(len(wave) / self.window_samples)
        # First and second moments of each layer, weighted by window length.
        totals: dict[int, Tensor] = {}
        for window in np.array_split(wave, n_windows):
            values = self.extract(window).to(self._device)
            if self.network.config.model_type == "whisper":
                states = whisper_states(self.network, values)
            else:
                states = self.network(values, output_hidden_states=True).hidden_states
            for layer, state in select_layers(states).items():
                moments = torch.stack([state[0].mean(0), state[0].square().mean(0)])
                totals[layer] = totals.get(layer, 0) + moments * (len(window) / len(wave))
        return {
            layer: torch.cat([mean, (mean_square - mean.square()).clamp(min=0).sqrt()])
            for layer, (mean, mean_square) in totals.items()
        }


def whisper_states(network: Any, frames: Tensor, mask: Tensor | None = None) -> list[Tensor]:
    """Return the hidden states for (rows, bands, frames). `mask` is false at padded frames.

    This runs the layers directly: Whisper's forward() needs 30 s of audio, and padding a short
    clip to that length multiplies its cost.
    """
    hidden, attention_mask = gelu(network.conv1(frames)), None
    if mask is not None:
        hidden = hidden * mask[:, None]
        # The second convolution has a stride of two.
        attention_mask = torch.where(mask[:, None, None, ::2], 0.0, -torch.inf)
    embeddings = gelu(network.conv2(hidden)).mT
    states = [embeddings + network.embed_positions.weight[: embeddings.shape[1]]]
    for layer in network.layers:
        states.append(layer(states[-1], attention_mask))
    return [*states[:-1], network.layer_norm(states[-1])]
