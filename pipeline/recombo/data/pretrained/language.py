"""Texts through a transformer, pooled over their tokens."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recombo.data.pretrained.base import Encoder, kept_layers

MOST_TOKENS, _BATCH_TOKENS = 512, 4096


class LanguageEncoder(Encoder):
    """The mean and the maximum over a text's tokens. A long text is read a window at a time."""

    default = "sentence-transformers/all-mpnet-base-v2"
    files = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
    takes = ("input_ids",)
    chunk_rows = 512

    def _part_of(self, whole: Any) -> Any:
        return getattr(whole, "text_model", None) or super()._part_of(whole)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its files, transformers makes up a tokenizer that knows no word.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer.json")

    def _pooled(self, decoded: list[Any]) -> dict[int, Tensor]:
        windows = self._tokenizer(
            [text or " " for text in decoded],
            truncation=True,
            max_length=min(MOST_TOKENS, self._tokenizer.model_max_length),
            return_overflowing_tokens=True,
        )
        # Windows of one length go together, so that no row is padded to suit its batch mates.
        by_length = defaultdict(list)
        for tokens, row in zip(
            windows["input_ids"], windows["overflow_to_sample_mapping"], strict=True
        ):
            by_length[len(tokens)].append((tokens, row))
        counts = torch.zeros(len(decoded), 1, device=self._device)
        sums: dict[int, Tensor] = {}
        peaks: dict[int, Tensor] = {}
        for length, own in by_length.items():
            tokens, rows = (
                torch.tensor(side, device=self._device) for side in zip(*own, strict=True)
            )
            size = max(1, _BATCH_TOKENS // length)
            for batch, at in zip(tokens.split(size), rows.split(size), strict=True):
                found = self.network(input_ids=batch, output_hidden_states=True)
                counts.index_add_(0, at, counts.new_full((len(at), 1), length))
                for layer, state in kept_layers(found.hidden_states).items():
                    blank = counts.new_zeros(len(decoded), state.shape[2])
                    sums.setdefault(layer, blank).index_add_(0, at, state.sum(1))
                    peak = peaks.setdefault(layer, blank - torch.inf)
                    peak.scatter_reduce_(
                        0, at[:, None].expand(-1, peak.shape[1]), state.amax(1), "amax"
                    )
        return {layer: torch.cat([sums[layer] / counts, peaks[layer]], 1) for layer in sums}
