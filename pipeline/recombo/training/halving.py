"""The hyperparameter search: Optuna proposes trials, and successive halving promotes the best.

This is asynchronous successive halving (ASHA) on a simulated clock, on which `tune.wave` workers
each take one training step per tick. Every decision reads only the results that have arrived by
that clock, so neither real timing nor the real number of workers changes the search.

A rung is a step at which trials are compared. A segment is the training up to a trial's next rung.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count, islice
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from recombo.core.progress import Log, Progress, Record, status
from recombo.core.space import INTEGER_NAMES, Space, Values
from recombo.core.storage import Journal, await_result
from recombo.training.jobs import RUNGS, Curve, Job, SearchJob, Segment, Trial, rung_steps

# The reduction factor: one in this many trials is promoted from each rung.
_REDUCTION = 3
_RANDOM_TRIALS = 8
# A space counts as exhausted after this many proposals in a row have been tried before.
_MAX_REPEATS = 50


def distributions_of(space: Space) -> dict[str, Any]:
    def distribution(key: str, entry: Any) -> Any:
        if isinstance(entry, list):
            return CategoricalDistribution(entry)
        return (IntDistribution if key.endswith(INTEGER_NAMES) else FloatDistribution)(**entry)

    return {key: distribution(key, entry) for key, entry in space.items()}


def _is_in(space: Space, values: Values) -> bool:
    return all(
        values[key] in entry
        if isinstance(entry, list)
        else entry["low"] <= values[key] <= entry["high"]
        for key, entry in space.items()
    )


class Halving:
    """Decides which segment of training comes next in one search."""

    def __init__(self, search: SearchJob, journal: Journal, wave: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.search = search
        self.trials: list[Trial] = []
        self._journal = journal
        self._wave = wave
        self._limit = search.trials
        self._clock = 0
        # A heap of the segments in progress on the simulated clock: (end, trial's number, rung).
        self._schedule: list[tuple[int, int, int]] = []
        # Each trial's latest segment, and the numbers of those that are really in progress.
        self.segments: dict[int, Segment] = {}
        self.running: set[int] = set()

    def propose(self) -> int | None:
        """The trial whose segment to run next, or None if a running one must end first.

        If none is running, None means that the search has ended.
        """
        while True:
            is_free = len(self._schedule) < self._wave
            if is_free and (number := self._promoted() or self._new_trial()) is not None:
                if self._start(number).result() is None:
                    self.running.add(number)
                    return number
            elif self._schedule and self._schedule[0][1] not in self.running:
                self._clock, number, rung = heapq.heappop(self._schedule)
                self._read_result(number, rung)
            else:
                return None

    def _job(self, values: Values) -> Job:
        return self.search.job(self.search.planner.with_values(values))

    def _start(self, number: int) -> Segment:
        """Schedules a trial's next segment. Trial 0 is the baseline, so it is never stopped."""
        trial = self.trials[number]
        job, steps = self._job(trial.values), rung_steps(trial.plan)
        rung = len(trial.scores) if number else len(RUNGS) - 1
        length = steps[rung] - (trial.curve[-1]["step"] if trial.curve else 0)
        heapq.heappush(self._schedule, (self._clock + int(length), number, rung))
        folder = self._journal.entry_location("trial", job)
        self.segments[number] = Segment(f"{self.search.name}.{number}", job, folder, steps[rung])
        return self.segments[number]

    def _read_result(self, number: int, rung: int) -> None:
        trial, segment = self.trials[number], self.segments[number]
        trial.curve, trial.failure = await_result(segment.folder, lambda _: segment.result())
        if trial.failure:
            return
        scores = {point["step"]: point["score"] for point in trial.curve if "score" in point}
        trial.scores = [scores[step] for step in rung_steps(trial.plan)[: rung + 1]]
        if len(trial.scores) == len(RUNGS):
            fit = segment.finished_fit()
            trial.weights, trial.resampled = fit.weights, fit.resampled

    def _promoted(self) -> int | None:
        """The next trial to promote: one in the top third of its rung, highest rung first."""
        scheduled = {number: rung for _, number, rung in self._schedule if number}
        is_complete, promoted = len(self.trials) >= self._limit, None
        for rung in range(len(RUNGS) - 1):
            is_complete &= rung not in scheduled.values()
            ranked = sorted(
                (-trial.scores[rung], number)
                for number, trial in enumerate(self.trials)
                if number and len(trial.scores) > rung and not trial.failure
            )
            # Round up once all of this rung's results are in, so that at least one is promoted.
            quota = (math.ceil if is_complete else math.floor)(len(ranked) / _REDUCTION)
            for _, number in ranked[:quota]:
                if len(self.trials[number].scores) == rung + 1 and number not in scheduled:
                    is_complete, promoted = False, number
                    break
        return promoted

    def leader(self) -> int:
        """The best of the trials that have come furthest."""
        ranks = [(len(t.scores), t.scores[-1:]) if not t.failure else () for t in self.trials]
        return ranks.index(max(ranks))

    def _new_trial(self) -> int | None:
        number = len(self.trials)
        if number >= self._limit:
            return None
        variants = self.search.planner.variants()
        variant = variants[number] if number < len(variants) else self.trials[self.leader()].variant
        tried = [trial.plan for trial in self.trials]
        for sampled in islice(self._samples(variant), _MAX_REPEATS) if number else [{}]:
            values = variant | sampled
            if (plan := self._job(values).plan) not in tried:
                resolved = self.search.planner.with_values(values).resolved()
                self.trials.append(Trial(variant, values, resolved, plan))
                return number
        self._limit = number
        return self._promoted()

    def _samples(self, variant: Values) -> Iterator[Values]:
        """Yields TPE's proposal, and then random ones. Optuna's trials cannot be promoted later,
        so each proposal gets a new study of all that is known."""
        space = self.search.planner.with_values(variant).space()
        distributions = distributions_of(space)
        seed = int(np.random.default_rng([self.search.seed, len(self.trials)]).integers(2**31))
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        study = optuna.create_study(sampler=sampler, direction="maximize")
        for trial in self.trials:
            if (trial.scores or trial.failure) and _is_in(space, trial.resolved):
                is_finished = trial.outcome == "finished"
                known = create_trial(
                    state=TrialState.COMPLETE if is_finished else TrialState.PRUNED,
                    value=trial.scores[-1] if is_finished else None,
                    intermediate_values={} if trial.failure else dict(enumerate(trial.scores)),
                    params={key: trial.resolved[key] for key in space},
                    distributions=distributions,
                )
                study.add_trial(known)
        for attempt in count():
            params = study.ask(distributions).params
            if "train.batch_size" in params:
                params["train.batch_size"] -= params["train.batch_size"] % 2
            yield params
            study.sampler = optuna.samplers.RandomSampler(seed + attempt)

    def expected_fits(self) -> float:
        """The expected training steps of the whole search, as a multiple of one full fit's."""
        fits, others = 1.0, self._limit - 1
        for share in np.diff([0, *RUNGS]):
            fits, others = fits + others * share, math.ceil(others / _REDUCTION)
        return fits


class Experiment(ExitStack):
    """Schedules several searches concurrently, and logs their progress."""

    def __init__(
        self,
        searches: Sequence[SearchJob],
        journal: Journal,
        wave: int,
        progress: Progress,
        log: Log,
    ) -> None:
        super().__init__()
        self._halvings = [Halving(search, journal, wave) for search in searches]
        # The most segments that can be in progress at once.
        self.width = sum(min(search.trials, wave) for search in searches)
        self._progress = progress
        self._log = log

    def propose(self) -> Segment | None:
        for halving in self._halvings:
            if (number := halving.propose()) is not None:
                self._log_trial(halving, number)
                return halving.segments[number]
        return None

    def _running(self) -> list[tuple[Halving, int]]:
        return [(halving, number) for halving in self._halvings for number in halving.running]

    def finish(self, segment: Segment) -> None:
        for halving, number in self._running():
            if halving.segments[number] is segment:
                halving.running.remove(number)
                self._log_trial(halving, number)

    def report(self) -> None:
        """Logs the running trials' new points, and updates the progress and the best so far."""
        curves = {trial: self._log_trial(*trial) for trial in self._running()}
        done = sum(
            curve[-1]["step"] / trial.plan.steps
            for halving in self._halvings
            for number, trial in enumerate(halving.trials)
            if (curve := curves.get((halving, number)) or trial.curve)
        )
        total = sum(halving.expected_fits() for halving in self._halvings)
        self._progress(min(done, total), total)
        self.close()
        self.enter_context(status(self._best_so_far() if done else "waiting for the first steps"))

    def _best_so_far(self) -> str:
        halving = next((h for h in self._halvings if h.running), self._halvings[0])
        trial = halving.trials[number := halving.leader()]
        if not trial.scores:
            return "no trial has a score yet"
        name, step = halving.segments[number].name, trial.curve[-1]["step"]
        return f"best so far: {name}, {trial.scores[-1]:.1%} at step {step:.0f}"

    def _log_trial(self, halving: Halving, number: int, **outcome: str) -> Curve:
        trial, segment = halving.trials[number], halving.segments[number]
        curve = trial.curve if outcome else segment.curve()
        params, is_running = trial.resolved | outcome, number in halving.running
        record = Record(params=params, curves={"": curve}, is_running=is_running)
        self._log(Record(trials={segment.name: record}))
        return curve

    def results(self) -> list[list[Trial]]:
        """Logs each trial's outcome, deletes its checkpoints, and returns each search's trials."""
        for halving in self._halvings:
            for number, trial in enumerate(halving.trials):
                self._log_trial(halving, number, outcome=trial.outcome)
                halving.segments[number].remove_checkpoints()
        return [halving.trials for halving in self._halvings]
