"""What the report shows of the first repeat's networks, as plain values that it can draw."""

from typing import Any

import numpy as np

from recombo.bundle import Bundle, load_bundle
from recombo.core.files import read_json
from recombo.data.kinds import KINDS
from recombo.data.schema import Samples
from recombo.data.shards import SplitStore
from recombo.evaluation import claims, pictures
from recombo.evaluation.imagined import evaluate_imagined_rows
from recombo.imagining.sampler import RowSampler
from recombo.models.slot_model import SlotModel
from recombo.selection.export import IMAGINING_SAMPLE, required_fits, unprojected_sample
from recombo.steps.infer.selection import SelectedRepeat
from recombo.steps.study_data import final_splits, load_features, network_splits
from recombo.study import Study


def report_examples(study: Study, selected: SelectedRepeat) -> dict[str, Any]:
    """Uses test rows where there are any. No choice depends on what it finds."""
    context, splits = selected.context, network_splits(study, 0)
    bundle = Bundle.of_fits(required_fits(selected.selection), [], context.training.rows)
    model = bundle.model()
    unseen = _first_filled(splits, ["test_unseen", "val_unseen"])
    seen = _first_filled(splits, ["test_seen"])
    trials = read_json(study.outputs / "tune/choices.json")[0]["trials"]
    examples = {
        "trials": claims.measure_trials(study, trials, context.tuning_split),
        "measure": study.target.measure,
    }
    if not isinstance(model, SlotModel):
        return examples | {"maps": pictures.attention_maps(bundle, model, unseen)}
    rows = Samples.concatenate([seen, unseen])
    information = claims.measure_information(bundle, rows).tolist()
    return examples | {
        "kind": bundle.schema.input.kind,
        "caption": KINDS[bundle.schema.input.kind].caption,
        "factors": list(bundle.schema.factors)[: claims.MAX_FACTORS],
        "information": [[None if np.isnan(v) else v for v in row] for row in information],
        "fits": claims.measure_ablations(study, rows),
        "examples": pictures.reconstructions(bundle, model, unseen),
        "swaps": pictures.slot_swaps(bundle, model, seen.subsample(500)),
        **_imagined_examples(study),
    }


def _first_filled(splits: SplitStore, names: list[str]) -> Samples:
    """The first of these splits that has at least two rows, or else the training rows."""
    filled = (name for name in names if len(splits.shards(0, [name])) > 1)
    return splits.read(0, [next(filled, "train")])


def _imagined_examples(study: Study) -> dict[str, Any]:
    """Of the selected model, if it can imagine and some combination is new to it."""
    model, held_out = load_bundle(study.outputs / "model"), study.splits.read(0, ["test_unseen"])
    if "imagination" not in model.parts or not len(held_out):
        return {}
    store, training = load_features(study, 0).store, study.splits.read(0, final_splits(study))
    training = unprojected_sample(training, model, store, *IMAGINING_SAMPLE)
    held_out = unprojected_sample(held_out, model, store, *IMAGINING_SAMPLE)
    imaginer = RowSampler(model)
    held_out = held_out.take(imaginer.can_draw(held_out.labels))
    return evaluate_imagined_rows(imaginer, training, held_out) if len(held_out) else {}
