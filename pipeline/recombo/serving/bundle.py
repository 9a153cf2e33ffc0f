"""The stored form of a model: a folder with weights.safetensors and model.json."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recombo import __version__
from recombo.core.errors import RecomboError
from recombo.core.files import file_hash, read_json, replacing, write_json
from recombo.data.grid import count_combinations
from recombo.data.schema import Schema
from recombo.data.shards import Shards
from recombo.models.build import Model, frozen
from recombo.models.network import Weights
from recombo.models.targets import TARGETS
from recombo.search.objective import SearchSpec
from recombo.training.plan import FitPlan

FORMAT_VERSION = 2
_WEIGHTS, _DESCRIPTION = "weights.safetensors", "model.json"
_MEND = "Copy the model's whole folder again, or run its study."


@dataclass(frozen=True)
class Bundle:
    schema: Schema
    plan: FitPlan
    weights: Weights
    training_combinations: np.ndarray
    search: SearchSpec = SearchSpec()  # noqa: RUF009 (frozen)

    def model(self) -> Model:
        return frozen(self.plan.model, self.weights)


def bundle_of(plan: FitPlan, weights: Weights, rows: Shards) -> Bundle:
    combinations = sorted(count_combinations(rows.label_blocks())) if rows.schema.factors else []
    return Bundle(rows.schema, plan, weights, np.array(combinations, np.int64))


def bundle_hash(folder: Path) -> str:
    """The description holds the checksum of the weights."""
    return file_hash(folder / _DESCRIPTION)


def save_bundle(folder: Path, bundle: Bundle) -> None:
    with replacing(folder) as partial:
        partial.mkdir()
        # Bytes, because safetensors' own writer makes a file that only its owner can read.
        (partial / _WEIGHTS).write_bytes(safetensors.numpy.save(bundle.weights))
        description = {
            "format_version": FORMAT_VERSION,
            "recombo_version": __version__,
            "schema": bundle.schema.to_json(),
            "plan": asdict(bundle.plan),
            "search": asdict(bundle.search),
            "training_combinations": bundle.training_combinations.tolist(),
            "weights_sha256": file_hash(partial / _WEIGHTS),
        }
        write_json(partial / _DESCRIPTION, description)


def load_bundle(folder: Path) -> Bundle:
    if not (folder / _DESCRIPTION).is_file():
        raise RecomboError(
            f"{folder} is not a recombo model: it has no {_DESCRIPTION}. "
            "A finished study has its model in outputs/model."
        )
    stored = read_json(folder / _DESCRIPTION, _MEND)
    try:
        return _decode(folder, stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise RecomboError(f"{folder / _DESCRIPTION} is damaged ({error!r}). {_MEND}") from error


def _decode(folder: Path, stored: dict[str, Any]) -> Bundle:
    if stored["format_version"] > FORMAT_VERSION:
        raise RecomboError(
            f"{folder} has model format {stored['format_version']}, and this recombo reads up "
            f"to {FORMAT_VERSION}. Upgrade recombo."
        )
    weights = folder / _WEIGHTS
    if not weights.is_file() or file_hash(weights) != stored["weights_sha256"]:
        raise RecomboError(f"{weights} is missing or damaged: its checksum differs. {_MEND}")
    schema, plan = Schema.from_json(stored["schema"]), FitPlan.from_json(stored["plan"])
    levels = (
        TARGETS[plan.model.target]
        .completed(replace(plan.model, levels=schema.level_counts), schema)
        .levels
    )
    if (levels, schema.input.shape) != (plan.model.levels, plan.model.shape):
        raise ValueError("the schema does not fit the networks")
    return Bundle(
        schema,
        plan,
        safetensors.numpy.load_file(weights),
        np.array(stored["training_combinations"], np.int64).reshape(-1, plan.model.slots),
        SearchSpec(**stored["search"]),
    )
