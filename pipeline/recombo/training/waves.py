"""Proposes tuning trials, and stops weak ones halfway (median stopping).

Tune's own searchers and schedulers answer in the order in which results arrive, so timing would
pick the winner. Here trials start in waves, and are proposed and judged on earlier waves alone.
"""

import statistics
from typing import Any

import optuna

from recombo.core.sections import Tune
from recombo.training.jobs import DECIDING_STAGE, TRIAL_STAGES, SearchJob, Trial


class Waves:
    """The trials of one repeat. Each variant gets one, and then Optuna tunes the best variant."""

    def __init__(self, job: SearchJob, settings: Tune) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.trials: list[Trial] = []
        self._job = job
        self._settings = settings
        self._variants = {str(variant): variant for variant in job.variants()}
        self._running: set[int] = set()
        # The number of trials in waves that have finished.
        self._completed = 0
        sampler = optuna.samplers.TPESampler(seed=job.seed, n_startup_trials=4)
        self._optuna = optuna.create_study(sampler=sampler, direction="maximize")
        for name in self._variants:
            self._optuna.enqueue_trial(self._initial_params(name))

    @property
    def total(self) -> int:
        return max(self._job.trials, 1)

    @property
    def is_exhausted(self) -> bool:
        return len(self.trials) >= self.total

    def history(self, number: int) -> tuple[object, ...]:
        """Everything that decides how a trial goes, as its key in the journal."""
        plans = [trial.plan for trial in self.trials[: number + 1]]
        return plans, self._job.data, self._settings.wave

    def propose(self) -> int | None:
        """Adds a trial and returns its number, or None until the current wave has finished."""
        number = len(self.trials)
        if self.is_exhausted or number >= self._completed + self._settings.wave:
            return None
        proposal = self._optuna.ask()
        variant = self._suggest(proposal)
        self.trials.append(Trial(variant, self._job.trial_plan(variant, proposal.params)))
        self._running.add(number)
        return number

    def should_continue(self, number: int, point: dict[str, float]) -> bool:
        """Records a stage's scores, and says whether the trial goes on to the next stage."""
        trial = self.trials[number]
        # A trial whose process died starts again, and repeats its points.
        trial.curve = [*(old for old in trial.curve if old["step"] < point["step"]), point]
        # A variant's first trial always finishes, because variants learn at different speeds.
        if point["stage"] != DECIDING_STAGE or number < len(self._variants):
            return point["stage"] < TRIAL_STAGES
        earlier_scores = [
            old["score"]
            for earlier in self.trials[: self._completed]
            for old in earlier.curve
            if old["stage"] == DECIDING_STAGE
        ]
        return not earlier_scores or point["score"] >= statistics.median(earlier_scores)

    def finish(self, number: int) -> None:
        """Marks a trial as ended. Optuna hears of the scores once the whole wave has ended."""
        self._running.discard(number)
        if self._running or (len(self.trials) % self._settings.wave and not self.is_exhausted):
            return
        for index in range(self._completed, len(self.trials)):
            trial = self.trials[index]
            self._optuna.tell(index, trial.score if trial.curve and not trial.failure else 0.0)
        self._completed = len(self.trials)

    def _initial_params(self, name: str) -> dict[str, Any]:
        variant = self._variants[name]
        params: dict[str, Any] = {"variant": name}
        starts = self._job.initial_values(variant)
        for key, (low, high) in self._job.bounds(variant, self._settings).items():
            params[key] = min(max(starts[key], low), high)
        return params

    def _suggest(self, proposal: optuna.Trial) -> Any:
        """Fills in the proposal's parameters, and returns its variant."""
        scored = [trial for trial in self.trials[: self._completed] if trial.curve]
        if len(self.trials) >= len(self._variants) and scored:
            variant = max(scored, key=lambda trial: (len(trial.curve), trial.score)).variant
        else:
            variant = self._variants[proposal.suggest_categorical("variant", list(self._variants))]
        for key, (low, high) in self._job.bounds(variant, self._settings).items():
            proposal.suggest_float(key, low, high, log=low > 0)
        return variant
