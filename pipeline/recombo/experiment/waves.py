"""Which trials to run, and which to stop halfway.

Tune's own searchers and schedulers answer in the order in which results arrive, so timing would
pick the winner. Here trials start in waves, and are proposed and judged on earlier waves alone.
"""

import statistics
from typing import Any

import optuna

from recombo.core.settings import Tune
from recombo.experiment.backend import Trial, TuneJob
from recombo.experiment.jobs import DECIDING_STAGE, TRIAL_STAGES
from recombo.experiment.planner import Variant

METRIC = "val_unseen"


class Waves:
    """The trials of one repeat."""

    def __init__(self, job: TuneJob, settings: Tune) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.trials: list[Trial] = []
        self._job, self._settings = job, settings
        self._variants = {str(variant): variant for variant in job.planner.variants()}
        self._running: set[int] = set()
        self._settled = 0
        sampler = optuna.samplers.TPESampler(seed=job.seed, n_startup_trials=4)
        self._optuna = optuna.create_study(sampler=sampler, direction="maximize")
        for name in self._variants:
            self._optuna.enqueue_trial(self._start(name))

    @property
    def total(self) -> int:
        return max(self._job.trials, 1)

    @property
    def is_exhausted(self) -> bool:
        return len(self.trials) >= self.total

    def history(self, number: int) -> tuple[object, ...]:
        """All that decides how a trial goes."""
        plans = [trial.plan for trial in self.trials[: number + 1]]
        return plans, self._job.data, self._settings.wave

    def _bounds(self, variant: Variant) -> dict[str, tuple[float, float]]:
        given = {"lambda": self._settings.lambda_range, "alpha": self._settings.alpha_range}
        starts = self._job.planner.start(variant)
        bounds, reach = {}, self._job.planner.target.tuning_reach
        for (name, span), start in zip(given.items(), starts, strict=True):
            if not self._job.trials:
                bounds[name] = (start, start)
            else:
                bounds[name] = (
                    (start / reach, start * reach) if span == "auto" else (span[0], span[1])
                )
        return bounds

    def _start(self, name: str) -> dict[str, Any]:
        """Each variant is first tried at its starting λ and α."""
        variant = self._variants[name]
        pairs = zip(self._bounds(variant).items(), self._job.planner.start(variant), strict=True)
        return {"variant": name} | {
            key: min(max(at, low), high) for (key, (low, high)), at in pairs
        }

    def _propose(self, trial: optuna.Trial) -> Variant:
        names = list(self._variants)
        scored = [earlier for earlier in self.trials[: self._settled] if earlier.curve]
        if len(self.trials) >= len(names) and scored:
            # Once each variant has had its turn, the budget goes to the leader's λ and α.
            leader = max(scored, key=lambda t: (len(t.curve), t.curve[-1][METRIC])).variant
            name = str(leader)
        else:
            name = trial.suggest_categorical("variant", names)
        variant = self._variants[name]
        for key, (low, high) in self._bounds(variant).items():
            trial.suggest_float(key, low, high, log=low > 0)
        return variant

    def propose(self) -> int | None:
        """The next trial's number, or None until the current wave has finished."""
        number = len(self.trials)
        if self.is_exhausted or number >= self._settled + self._settings.wave:
            return None
        proposal = self._optuna.ask()
        planner, variant, values = self._job.planner, self._propose(proposal), proposal.params
        plan = planner.plan(variant, values["lambda"], values["alpha"], self._job.seed)
        self.trials.append(Trial(variant, planner.trial_plan(plan)))
        self._running.add(number)
        return number

    def should_continue(self, number: int, point: dict[str, float]) -> bool:
        """Records a stage's scores, and says whether the trial has earned the next."""
        # A trial whose process died starts again.
        earlier = [own for own in self.trials[number].curve if own["step"] < point["step"]]
        self.trials[number].curve = [*earlier, point]
        # A variant's first trial always finishes: variants learn at different speeds.
        if point["stage"] != DECIDING_STAGE or number < len(self._variants):
            return point["stage"] < TRIAL_STAGES
        rivals = [
            own[METRIC]
            for trial in self.trials[: self._settled]
            for own in trial.curve
            if own["stage"] == DECIDING_STAGE
        ]
        return not rivals or point[METRIC] >= statistics.median(rivals)

    def finish(self, number: int) -> None:
        self._running.discard(number)
        if self._running or (len(self.trials) % self._settings.wave and not self.is_exhausted):
            return
        for earlier in range(self._settled, len(self.trials)):
            trial = self.trials[earlier]
            score = trial.curve[-1][METRIC] if trial.curve and not trial.failure else 0.0
            self._optuna.tell(earlier, score)
        self._settled = len(self.trials)
