"""A pool of Ray actors that run the latent search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ray
import torch
from ray.util import ActorPool

from recombo.jobs import prepare_process
from recombo.models.slot_model import SlotModel, Weights
from recombo.models.spec import ModelSpec
from recombo.search import Answers, SearchSpec, chunks_of, predict, wants_bf16


class _SearchActor:
    def __init__(self, precision: str) -> None:
        self._device = torch.device(prepare_process())
        self._bf16 = wants_bf16(precision, self._device)
        self._loaded: Any = None

    def search(self, model: list[Any], stored: np.ndarray, specs: Sequence[SearchSpec]) -> Answers:
        """`model` wraps a reference, so that the weights are fetched once, not with each chunk."""
        if self._loaded != model[0]:
            self._model = SlotModel.frozen(*ray.get(model[0])).to(self._device)
            self._loaded = model[0]
        return predict(self._model, stored, specs, self._bf16)


class SearchPool:
    def __init__(self, actors: int, gpus_each: float, precision: str) -> None:
        # A restarted actor reloads the weights, and its chunk is run again.
        kind: Any = ray.remote(num_cpus=1, num_gpus=gpus_each, max_restarts=2, max_task_retries=-1)(
            _SearchActor
        )
        self._actors = [kind.remote(precision) for _ in range(actors)]

    def searcher(self, model_spec: ModelSpec, weights: Weights) -> Any:
        model = [ray.put((model_spec, weights))]

        def search(stored: np.ndarray, specs: Sequence[SearchSpec]) -> Answers:
            answers = ActorPool(self._actors).map(
                lambda actor, chunk: actor.search.remote(model, chunk, specs),
                chunks_of(stored),
            )
            return Answers.joined(list(answers))

        return search

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
