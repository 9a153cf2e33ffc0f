"""Imagines each stimulated cell type of kang, from all the other cells. Needs RECOMBO_DATA."""

import os
import warnings
from pathlib import Path

import numpy as np
from scipy import stats

from figures import record_measures
from recombo.core.params import settings_from
from recombo.data.loading.files import load_dataset
from recombo.model.imagining.column_means import CombinationGroups
from recombo.model.imagining.tabular import TabularSampler
from recombo.steps.imagined import explained
from recombo.training.gaussians import design_matrix

_DRAWN = 4000
_COVERAGE = 0.95
# In the order of the scores, each with the factor that gives its unit.
_MEASURES = {
    "change explained by `imagine`": 100,
    "change explained by adding the effects": 100,
    "imagined spread, where real is 100": 100,
    "imagined zeros": 100,
    "real zeros": 100,
    "change explained with `like`": 100,
    "genes that `effect` calls": 1,
    "genes that `effect` calls with the right sign": 100,
    "`effect`'s 95% interval holds": 100,
    "genes that a t-test on imagined cells calls": 1,
    "genes that this t-test calls with the right sign": 100,
}


def effect_scores(effect, imagined: np.ndarray, real: np.ndarray, controls: np.ndarray) -> list:
    """How often `effect`, and a t-test on imagined cells, call the sign that the real cells have.

    The real change is itself an estimate, so its sampling noise is added to the interval.
    """
    change, half_width, _ = effect
    real_change = real.mean(0) - controls.mean(0)
    is_called = np.abs(change) > half_width
    noise = stats.norm.ppf((1 + _COVERAGE) / 2) * real.std(0, ddof=1) / np.sqrt(len(real))
    holds = np.abs(real_change - change) <= np.hypot(half_width, noise)
    scores = [is_called.sum(), (change * real_change > 0)[is_called].mean(), holds.mean()]
    with warnings.catch_warnings(action="ignore"):
        test = stats.ttest_ind(imagined, controls, equal_var=False)
    is_called = test.pvalue < 1 - _COVERAGE
    return [*scores, is_called.sum(), (test.statistic * real_change > 0)[is_called].mean()]


def main(left_out: str = "stim") -> None:
    path = Path(os.environ["RECOMBO_DATA"], "kang/cells.csv")
    settings = settings_from({"data.path": str(path), "data.factors": "cell_type,condition"})
    cells = load_dataset(settings.data, None, Path()).samples.sample()
    schema, rows = cells.schema, {}
    condition = schema.factors["condition"].index(left_out)
    for number, name in enumerate(schema.factors["cell_type"]):
        hole = np.array([number, condition])
        is_held, is_same_type = (cells.labels == hole).all(1), cells.labels[:, 0] == number
        training, real = cells.take(~is_held), cells.inputs[is_held]
        imagine = TabularSampler.fit(training.inputs, training.labels, schema.level_counts)
        imagined = imagine(hole, _DRAWN, np.random.default_rng(0))
        seen = CombinationGroups.of(training.labels)
        effects = seen.effects(seen.means(training.inputs), schema.level_counts)
        additive = (design_matrix(hole[None], schema.level_counts) @ effects)[0]
        before = cells.inputs[is_same_type & ~is_held].mean(0)
        rows[name] = [
            *(explained(mean, real.mean(0), before) for mean in (imagined.mean(0), additive)),
            np.sqrt(imagined.var(0).sum() / real.var(0, ddof=1).sum()),
            *((values == 0).mean() for values in (imagined, real)),
        ]
        control = np.array([number, 1 - condition])
        controls = cells.inputs[is_same_type & ~is_held]
        changed = imagine.change(controls, control, hole, np.random.default_rng(0))
        rows[name].append(explained(changed.mean(0), real.mean(0), before))
        effect = imagine.observed.effect(
            np.stack([hole, control]),
            np.array([1.0, -1.0]),
            schema.level_counts,
            imagine.marginals.is_count,
            _COVERAGE,
        )
        rows[name] += effect_scores(effect, imagined[: len(real)], real, controls)
    record_measures(
        (
            "kang",
            name,
            {m: unit * s for (m, unit), s in zip(_MEASURES.items(), scores, strict=True)},
        )
        for name, scores in rows.items()
    )


if __name__ == "__main__":
    main()
