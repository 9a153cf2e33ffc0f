"""A pool of Ray actors that run the latent search, and outlives any of them."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import ray
import torch

from recombo.cluster.runtime import RETRIES, require
from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows
from recombo.experiment.jobs import prepare_process
from recombo.models.build import frozen
from recombo.models.network import Weights
from recombo.models.precision import wants_bf16
from recombo.models.spec import ModelSpec
from recombo.search.answers import NO_SEARCH, Answers, LocalSearcher, Searcher, chunks_of
from recombo.search.objective import SearchSpec

# One chunk runs while the next is on its way.
_CHUNKS_AN_ACTOR = 2


class SearchActor:
    def __init__(self, use_gpu: bool, precision: str) -> None:
        self._device = torch.device(prepare_process(use_gpu))
        self._bf16 = wants_bf16(precision, self._device)
        self._loaded: Any = None

    def start(self) -> None:
        pass

    def search(self, model: list[Any], stored: np.ndarray, *options: Any) -> Answers:
        """`model` wraps a reference, so that the weights are fetched once, not with each chunk."""
        if self._loaded != model[0]:
            self._search = LocalSearcher(frozen(*ray.get(model[0])).to(self._device), self._bf16)
            self._loaded = model[0]
        return self._search(stored, *options)


class SearchPool:
    """Only actors that have started get work: one whose node is gone may never find another."""

    def __init__(self, actors: int, gpus_each: float, precision: str, wait: float) -> None:
        kind: Any = ray.remote(num_cpus=1, num_gpus=gpus_each)(SearchActor)
        self._new_actor = partial(kind.remote, gpus_each > 0, precision)
        self._require = partial(require, "infer.actors", cpus=1, gpus=gpus_each, wait=wait)
        self._require(actors)
        self._deaths_left = RETRIES * actors
        self._actors: list[Any] = []
        # An actor stands here once for each chunk that it can take.
        self._free: deque[Any] = deque()
        # Each unfinished call's actor and numbered chunk; no chunk for an actor's start.
        self._calls: dict[Any, tuple[Any, tuple[int, np.ndarray] | None]] = {}
        for _ in range(actors):
            self._add_actor()

    def _add_actor(self) -> None:
        self._actors.append(actor := self._new_actor())
        self._calls[actor.start.remote()] = actor, None

    def _replace(self, actor: Any) -> None:
        if actor not in self._actors:
            return
        self._actors.remove(actor)
        self._free = deque(other for other in self._free if other != actor)
        self._deaths_left -= 1
        if self._deaths_left < 0:
            raise RecomboError(
                "Search actors keep dying, perhaps for lack of memory. Lower infer.actors."
            )
        self._add_actor()

    def searcher(self, model_spec: ModelSpec, weights: Weights) -> Searcher:
        return partial(self._search, [ray.put((model_spec, weights))])

    def _search(
        self,
        model: list[Any],
        stored: AnyRows,
        specs: Sequence[SearchSpec] = NO_SEARCH,
        with_errors: bool = False,
    ) -> Answers:
        waiting = deque(enumerate(chunks_of(stored)))
        answers: dict[int, Answers] = {}
        total = len(waiting)
        while len(answers) < total:
            while waiting and self._free:
                actor, chunk = self._free.popleft(), waiting.popleft()
                self._calls[actor.search.remote(model, chunk[1], specs, with_errors)] = actor, chunk
            done, _ = ray.wait(list(self._calls), timeout=5)
            if not done:
                self._require(1)
                continue
            actor, sent = self._calls.pop(done[0])
            try:
                answer = ray.get(done[0])
            except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
                self._replace(actor)
                waiting.extendleft([sent] if sent else [])
                continue
            if sent:
                answers[sent[0]] = answer
            if actor in self._actors:
                self._free.extend([actor] * (1 if sent else _CHUNKS_AN_ACTOR))
        return Answers.joined([answers[number] for number in range(total)])

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
