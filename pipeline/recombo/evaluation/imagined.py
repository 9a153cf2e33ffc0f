"""Imagined rows against the real rows of held-out combinations, and against two simple rivals."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from recombo.data.kinds import KINDS
from recombo.data.schema import InputSpec, Samples, evenly_spaced
from recombo.methods.column_means import Seen
from recombo.models.additive import design_of
from recombo.serving.imagining import Imaginer

_SCORED, _DRAWN, _PAINTED = 16, 500, 100
_SHOWN, _ROWS_SHOWN, _POINTS, _COLUMNS_SHOWN = 3, 6, 80, 8


@dataclass(frozen=True)
class Comparison:
    """One held-out combination. Rows are flat, and in the unit that is scored."""

    combination: np.ndarray
    real: np.ndarray
    imagined: np.ndarray
    additive: np.ndarray
    nearest_combination: np.ndarray
    nearest: np.ndarray


def explained(predicted: np.ndarray, real: np.ndarray, before: np.ndarray) -> float:
    """The share of the change from the means `before` to the `real` ones."""
    return float(1 - np.square(predicted - real).sum() / (np.square(real - before).sum() or np.nan))


def scores_of(comparisons: list[Comparison]) -> dict[str, float]:
    """The change is that from the nearest seen combination, which so explains none of it."""
    rows = {
        side: [getattr(c, side) for c in comparisons] for side in ("real", "imagined", "nearest")
    }
    real, imagined, nearest = (np.array([r.mean(0) for r in own]) for own in rows.values())
    rivals = {"": imagined, "_additive": np.array([c.additive for c in comparisons])}
    rivals["_nearest"] = nearest
    scores = {f"explained{name}": explained(own, real, nearest) for name, own in rivals.items()}
    variances = {side: np.array([_variance(r) for r in own]) for side, own in rows.items()}
    with np.errstate(divide="ignore", invalid="ignore"):
        noise = (variances["real"] / [len(own) for own in rows["real"]]).sum()
        scores["explained_ceiling"] = 1 - noise / np.square(real - nearest).sum()
        for name, side in (("spread", "imagined"), ("spread_nearest", "nearest")):
            ratios = (variances[side] / variances["real"])[variances["real"] > 0]
            scores[name] = np.sqrt(np.median(ratios)) if len(ratios) else np.nan
    scores["combinations"] = len(comparisons)
    return {name: float(own) for name, own in scores.items() if np.isfinite(own)}


def _variance(rows: np.ndarray) -> float:
    return float(rows.var(0, ddof=1).sum()) if len(rows) > 1 else 0.0


def imagined_exhibits(imaginer: Imaginer, training: Samples, held_out: Samples) -> dict[str, Any]:
    """Both hold rows as the projection reads them. Columns with units count in deviations."""
    schema, spec = training.schema.scored, training.schema.input
    is_flat = imaginer.gives_features or not KINDS[spec.kind].convolved
    seen, flat = Seen.of(training.scored.labels), _filled(training)
    centre, unit = flat.mean(0), np.ones(1, np.float32)
    if is_flat:
        unit = np.where(flat.std(0) > 1e-7 * np.abs(centre), flat.std(0), np.inf)
    flat, real = (flat - centre) / unit, (_filled(held_out) - centre) / unit
    means, held = seen.means(flat), Seen.of(held_out.scored.labels)
    effects, random = seen.effects(means, schema.level_counts), np.random.default_rng(0)

    def compared(number: int) -> Comparison:
        combination, is_own = held.combinations[number], held.which == number
        # With the real rows' levels of any nuisance factor.
        labels = random.choice(held_out.labels[is_own], _PAINTED if imaginer.is_painted else _DRAWN)
        imagined = (imaginer.rows(labels, random) - centre) / unit
        additive = (design_of(combination[None], schema.level_counts) @ effects)[0]
        differences = (seen.combinations != combination).sum(1)
        nearest = np.lexsort([np.square(means - additive).sum(1), differences])[0]
        beside = seen.combinations[nearest], flat[seen.which == nearest]
        return Comparison(combination, real[is_own], imagined, additive, *beside)

    comparisons = list(map(compared, _spaced(np.arange(len(held.counts)), _SCORED)))
    shown = []
    for own in (comparisons[at] for at in _spaced(np.arange(len(comparisons)), _SHOWN)):
        sides = {"real": own.real, "imagined": own.imagined, "nearest": own.nearest}
        views = (
            _measurements(sides, imaginer.column_names)
            if is_flat
            else _pictures({s: r + centre for s, r in sides.items()}, spec)
        )
        names = map(schema.describe, (own.combination, own.nearest_combination))
        shown.append({**dict(zip(("name", "nearest"), names, strict=True)), **views})
    page = {"shown": shown, "caveat": imaginer.caveat, "is_flat": is_flat}
    return {"imagined": page, "imagined_scores": scores_of(comparisons)}


def _filled(rows: Samples) -> np.ndarray:
    """A gap takes the mean of its combination."""
    flat, seen = rows.inputs.reshape(len(rows), -1).astype(np.float32), Seen.of(rows.labels)
    gaps = np.nonzero(np.isnan(flat))
    if len(gaps[0]):
        flat[gaps] = seen.means(flat)[seen.which[gaps[0]], gaps[1]]
    return flat


def _spaced(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[evenly_spaced(len(rows), count)]


def _measurements(sides: dict[str, np.ndarray], names: list[str]) -> dict[str, Any]:
    """Rows on the two axes along which these vary most, and the columns that really change most."""
    points = {side: _spaced(rows, _POINTS) for side, rows in sides.items()}
    every = np.concatenate(list(points.values()))
    axes = np.linalg.svd(every - every.mean(0), full_matrices=False)[2][:2].T
    axes = np.pad(axes, ((0, 0), (0, 2 - axes.shape[1])))
    change = np.abs(sides["real"].mean(0) - sides["nearest"].mean(0))
    columns = np.argsort(-change, kind="stable")[:_COLUMNS_SHOWN]
    ranges = {
        side: [rows[:, columns].mean(0), *np.quantile(rows[:, columns], [0.1, 0.9], 0)]
        for side, rows in sides.items()
    }
    return {
        "points": {side: _plain((rows - every.mean(0)) @ axes) for side, rows in points.items()},
        "columns": [names[at] for at in columns],
        "ranges": {side: _plain(np.array(own)) for side, own in ranges.items()},
    }


def _pictures(sides: dict[str, np.ndarray], spec: InputSpec) -> dict[str, Any]:
    """What has no full scale, as a spectrogram has not, is kept as numbers for a chart."""
    kind = KINDS[spec.kind]
    rows = {s: _spaced(own, _ROWS_SHOWN).reshape(-1, *spec.shape) for s, own in sides.items()}
    if not kind.full_scale:
        return {"spectra": {side: _plain(own[: _ROWS_SHOWN // 2]) for side, own in rows.items()}}
    scale = kind.full_scale
    return {"rows": {s: [kind.show(row / scale, spec) for row in own] for s, own in rows.items()}}


def _plain(values: np.ndarray) -> Any:
    return values.astype(float).round(2).tolist()
