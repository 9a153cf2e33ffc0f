"""The search's decisions, on made-up fits whose scores are a known function of the settings."""

import math
import random
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

import numpy as np
import pytest

from recombo.core.progress import STATUS, no_log, no_progress
from recombo.core.storage import Journal, Storage
from recombo.steps.trial_scores import RowScores
from recombo.steps.tuning import setting_effects
from recombo.training.halving import Experiment
from recombo.training.jobs import SearchJob, fit_interleaved, winner
from recombo.training.loop import DivergedError
from support import refused

START = {"model.alpha": 1.0, "model.hidden": 7}
SPACE = {"model.alpha": {"low": 0.01, "high": 10, "log": True}, "model.hidden": [2, 4]}


@dataclass(frozen=True)
class Plan:
    alpha: float
    hidden: int
    steps: int = 40


@dataclass
class Fit:
    plan: Plan
    taken: list
    step: int = 0

    def steps_until(self, step):
        if self.plan.alpha > 5:
            raise DivergedError("Too much noise.")
        self.taken += [self.plan] * (step - self.step)
        self.step = step
        yield

    def losses(self):
        return {"loss": 1.0}

    def state(self):
        return {"step": np.array(self.step)}

    weights = state

    def restore(self, state):
        self.step = int(state["step"])


@dataclass(frozen=True)
class Job:
    """It scores best at an α of 0.1, and its bootstrap noise has the given deviation."""

    plan: Plan
    noise: float
    taken: ClassVar[list] = []
    can_interleave: ClassVar[bool] = True

    def start(self, *_):
        return Fit(self.plan, self.taken)

    def validation(self, fit):
        return self

    def summary(self):
        return {"score": 1 - abs(math.log10(self.plan.alpha / 0.1)) / 10}

    def resampled(self):
        generator = np.random.default_rng(int(1e9 * self.plan.alpha))
        return list(self.summary()["score"] + self.noise * generator.normal(size=100))


@dataclass
class Planner:
    values: dict
    searched: dict

    def with_values(self, values):
        return Planner(self.values | values, self.searched)

    def variants(self):
        return [{}]

    def space(self):
        return self.searched

    def resolved(self):
        return self.values


def searched(folder, trials, workers=1, space=SPACE, noise=0.001, start=START, log=no_log):
    """Runs the segments on as many imagined workers, which finish in a random order."""
    search = SearchJob(
        "trial 0", 3, trials, Planner(start, space), lambda p: Job(Plan(*p.values.values()), noise)
    )
    Job.taken.clear()
    running, order = [], random.Random(workers)
    journal = Journal(Storage(str(folder)), "")
    with Experiment([search], journal, 4, no_progress, log) as experiment:
        while True:
            while len(running) < workers and (segment := experiment.propose()):
                running.append(segment)
            if not running:
                return experiment.results()[0]
            segment = running.pop(order.randrange(len(running)))
            with segment.recording_divergence():
                fit_interleaved([segment], 1, "cpu")
            experiment.finish(segment)
            experiment.report()


def test_promising_trials_go_on_from_their_checkpoints_and_the_best_wins(tmp_path):
    start, *others = trials = searched(tmp_path, 30)
    assert (start.resolved, start.outcome) == (START, "finished")
    assert all(t.plan.hidden in (2, 4) and 0.01 <= t.plan.alpha <= 10 for t in others)
    reached = [t.curve[-1]["step"] if t.curve else 0 for t in trials]
    assert [Job.taken.count(trial.plan) for trial in trials] == reached
    assert set(reached) == {0, 10, 20, 40} and sum(reached) < 0.6 * 30 * 40
    best = max((t for t in trials if t.scores), key=lambda trial: trial.scores[0])
    assert trials[winner(trials)] is best and 0.07 < best.plan.alpha < 0.14
    assert not list(tmp_path.glob("*/checkpoint-*")) and not STATUS


def test_neither_the_workers_nor_their_order_change_the_search(tmp_path):
    one, *several = (searched(tmp_path / str(n), 20, workers=n) for n in (1, 2, 4, 9))
    for trials in several:
        np.testing.assert_equal(list(map(vars, trials)), list(map(vars, one)))


def test_more_trials_keep_the_finished_ones(tmp_path):
    few = searched(tmp_path / "grown", 11)
    more = searched(tmp_path / "grown", 20)
    assert [trial.plan for trial in more[:11]] == [trial.plan for trial in few]
    finished = {trial.plan for trial in few if trial.outcome == "finished"}
    assert len(finished) > 1 and finished.isdisjoint(Job.taken)
    np.testing.assert_equal(list(map(vars, more)), list(map(vars, searched(tmp_path / "new", 20))))
    searched(tmp_path / "grown", 20)
    assert not Job.taken


def test_a_lead_within_the_noise_leaves_the_starting_values(tmp_path):
    trials = searched(tmp_path, 12, noise=0.1)
    assert max(trial.scores[-1] for trial in trials if trial.resampled) > trials[0].scores[-1]
    assert winner(trials) == 0


@pytest.mark.parametrize("count", [2, 3, 6])
def test_some_other_trial_always_reaches_the_end(tmp_path, count):
    trials = searched(tmp_path, count, space={"model.alpha": {"low": 2, "high": 4}})
    assert [trial.outcome for trial in trials].count("finished") == 2 and winner(trials) == 0


def test_a_small_space_is_tried_once_and_ends_the_search(tmp_path):
    trials = searched(tmp_path, 50, space={"model.hidden": [2, 4, 7]})
    assert sorted(trial.plan.hidden for trial in trials) == [2, 4, 7]


def test_a_start_that_diverges_is_replaced_if_anything_finishes(tmp_path):
    start = START | {"model.alpha": 9.0}
    assert winner(searched(tmp_path, 4, space={"model.alpha": [1.0]}, start=start)) == 1
    with refused("No tuning trial finished", "Too much noise"):
        winner(searched(tmp_path, 4, space={"model.alpha": [8.0]}, start=start))


def test_a_trial_is_logged_when_it_starts_and_the_best_is_shown(tmp_path):
    logged = []
    searched(tmp_path, 3, log=lambda record: logged.append((*record.trials.items(), *STATUS)))
    (name, first), *_ = logged[0]
    assert (name, first.is_running, first.curves) == ("trial 0.0", True, {"": []})
    (_, last), shown = logged[-1]
    assert not last.is_running and last.params["outcome"] and "best so far: trial 0." in shown


def row_scores(metric, scores, combinations, seen=0):
    is_seen, scores = np.arange(len(scores)) < seen, np.array(scores, float)
    return RowScores(metric, scores, is_seen, np.array(combinations), 1.0 - is_seen, scores > 0)


@pytest.mark.parametrize(
    ("metric", "score"),
    [("balanced", 0.625), ("unseen", 0.75), ("worst_combination", 0.5), ("area", 0.375)],
)
def test_each_metric(metric, score):
    rows = row_scores(metric, [1, 0, 1, 1, 1, 0], [0, 0, 1, 1, 2, 2], seen=2)
    assert rows.summary() == {"val_unseen": 0.75, "val_seen": 0.5, "score": score}


def test_a_gain_in_one_combination_is_noisier_than_the_same_gain_in_all():
    combinations = np.arange(1000) // 200
    start, in_one, in_all = (
        np.array(row_scores("unseen", scores, combinations).resampled())
        for scores in (np.zeros(1000), combinations == 0, np.arange(1000) % 5 == 0)
    )
    assert 2 * (in_one - start).std() > 0.2 > 10 * (in_all - start).std()


def test_the_setting_that_matters_has_the_importance_and_an_effect_beyond_its_noise():
    generator, numbers = np.random.default_rng(0), [0.001, 0.01, 0.1, 1.0]
    rows = [
        {"rate": rate, "decay": decay, "flag": flag, "fixed": 1}
        | {"first_score": math.log10(rate) / 10 + generator.normal(0, 0.01)}
        for rate, decay, flag in product(numbers, numbers, (False, True))
    ]
    rate, *others = setting_effects(rows, ["decay", "rate", "flag", "fixed"])
    assert (rate["setting"], rate["better"]) == ("rate", "higher") and len(others) == 2
    assert rate["importance"] > 0.6 and rate["effect"] > 3 * rate["noise"]
    assert all(other["effect"] < other["noise"] for other in others)
