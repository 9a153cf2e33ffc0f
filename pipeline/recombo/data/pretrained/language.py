"""Text features from a pretrained transformer."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recombo.data.pretrained.base import Encoder, select_layers

_MAX_WINDOW_TOKENS = 512
_MAX_BATCH_TOKENS = 4096


class LanguageEncoder(Encoder):
    """Mean and max pooling over the tokens of a text. Long texts are split into windows."""

    default = "sentence-transformers/all-mpnet-base-v2"
    files = (
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
        *("vocab.txt", "vocab.json", "merges.txt"),
    )
    input_names = ("input_ids",)
    chunk_rows = 512

    def _select_submodule(self, model: Any) -> Any:
        return getattr(model, "text_model", None) or super()._select_submodule(model)

    def _load_preprocessing(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # If the files are missing, transformers builds a tokenizer with an empty vocabulary.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise ValueError("it has no tokenizer.json")
        limits = (_MAX_WINDOW_TOKENS, self.tokenizer.model_max_length, self._position_count())
        self.window_tokens = min(limit for limit in limits if limit > 0)

    def _position_count(self) -> int:
        """The number of positions that the network can embed, or at most 0 if it has no limit."""
        count = getattr(self.network.config, "max_position_embeddings", None) or 0
        table = getattr(getattr(self.network, "embeddings", None), "position_embeddings", None)
        # RoBERTa and its relatives number their positions from after the padding index.
        padding_index = getattr(table, "padding_idx", None)
        return count if padding_index is None else count - padding_index - 1

    def tokenize(self, texts: list[str]) -> Any:
        """The tokenizer's output, with a row of `input_ids` for each window of each text."""
        return self.tokenizer(
            [text or " " for text in texts],
            truncation=True,
            max_length=self.window_tokens,
            return_overflowing_tokens=True,
        )

    def _encode_batch(self, prepared: list[Any]) -> dict[int, Tensor]:
        windows = self.tokenize(prepared)
        # Batch windows of equal length: padding would make features depend on the batch.
        by_length = defaultdict(list)
        for tokens, row in zip(
            windows["input_ids"], windows["overflow_to_sample_mapping"], strict=True
        ):
            by_length[len(tokens)].append((tokens, row))
        token_counts = torch.zeros(len(prepared), 1, device=self._device)
        sums: dict[int, Tensor] = {}
        maxima: dict[int, Tensor] = {}
        for length, group in by_length.items():
            group_tokens = torch.tensor([tokens for tokens, _ in group], device=self._device)
            group_rows = torch.tensor([row for _, row in group], device=self._device)
            batch_size = max(1, _MAX_BATCH_TOKENS // length)
            for input_ids, rows in zip(
                group_tokens.split(batch_size), group_rows.split(batch_size), strict=True
            ):
                outputs = self.network(input_ids=input_ids, output_hidden_states=True)
                token_counts.index_add_(0, rows, token_counts.new_full((len(rows), 1), length))
                for layer, state in select_layers(outputs.hidden_states).items():
                    width = state.shape[2]
                    if layer not in sums:
                        sums[layer] = token_counts.new_zeros(len(prepared), width)
                        maxima[layer] = torch.full_like(sums[layer], -torch.inf)
                    sums[layer].index_add_(0, rows, state.sum(1))
                    index = rows[:, None].expand(-1, width)
                    maxima[layer].scatter_reduce_(0, index, state.amax(1), "amax")
        return {layer: torch.cat([sums[layer] / token_counts, maxima[layer]], 1) for layer in sums}
