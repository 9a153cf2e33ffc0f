"""Encoders of each kind with a few random weights, saved as `embed.model` takes them."""

import json
import string

import torch


def _vision(folder, transformers, sizes):
    folder.mkdir(parents=True, exist_ok=True)
    sizes_of_input = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes_of_input))
    config = transformers.Dinov2Config(image_size=16, patch_size=4, **sizes)
    return transformers.Dinov2Model(config)


def _speech(folder, transformers, sizes):
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    stacks = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        d_model=sizes["hidden_size"], vocab_size=4, init_std=0.2, **stacks, **tokens
    )
    return transformers.WhisperModel(config)


def _language(folder, transformers, sizes):
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=64).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=64, intermediate_size=32, **sizes
    )
    return transformers.BertModel(config)


def write_encoder(folder, kind, seed=0):
    """DINOv2 for an image, Whisper for audio, or BERT for a document. Returns the setting."""
    import transformers

    build = {"image": _vision, "audio": _speech, "document": _language}[kind]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        build(folder, transformers, sizes).save_pretrained(folder)
    return {"embed.model": str(folder)}
