"""What the report shows of the first repeat's networks, as plain values that it can draw."""

from typing import Any

import numpy as np

from recombo.core.files import read_json
from recombo.data.kinds import KINDS
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import Samples
from recombo.evaluation import claims, pictures
from recombo.evaluation.imagined import imagined_exhibits
from recombo.experiment.study import Study
from recombo.experiment.study_data import final_splits, working_splits
from recombo.models.slot_model import SlotModel
from recombo.serving.assembly import IMAGINATION_SAMPLE
from recombo.serving.bundle import Bundle, load_bundle
from recombo.serving.imagining import Imaginer
from recombo.serving.unprojected import unprojected


def exhibits(study: Study, bundle: Bundle) -> dict[str, Any]:
    """Of test rows where there are any. Nothing is chosen by these."""
    store, model = working_splits(study, 0), bundle.model()
    unseen, seen = (
        next(rows for name in names if len(rows := store.read(0, [name])) > 1 or name == "train")
        for names in (("test_unseen", "val_unseen", "train"), ("test_seen", "train"))
    )
    trials = read_json(study.outputs / "tune/choices.json")[0]["trials"]
    found: dict[str, Any] = {
        "trials": claims.measured_trials(study, trials),
        "measure": study.target.measure,
    }
    if not isinstance(model, SlotModel):
        return found | {"maps": pictures.attention_maps(bundle, model, unseen)}
    rows = Samples.joined([seen, unseen])
    shares = claims.information_of(bundle, rows)
    return found | {
        "kind": bundle.schema.input.kind,
        "caption": KINDS[bundle.schema.input.kind].caption,
        "factors": list(bundle.schema.factors)[: claims.MOST_FACTORS],
        "information": [[None if np.isnan(v) else v for v in row] for row in shares.tolist()],
        "fits": claims.measured_fits(study, rows),
        "examples": pictures.reconstructions(bundle, model, unseen),
        "swaps": pictures.slot_swaps(bundle, model, seen.at_most(500)),
        **_imagined(study),
    }


def _imagined(study: Study) -> dict[str, Any]:
    """By the model that was handed over, if it can imagine and some combination is new to it."""
    model, held_out = load_bundle(study.outputs / "model"), study.splits.read(0, ["test_unseen"])
    if "imagination" not in model.parts or not len(held_out):
        return {}
    store, training = (
        FeatureStore(study.outputs / "embed"),
        study.splits.read(0, final_splits(study)),
    )
    sides = (unprojected(own, model, store, *IMAGINATION_SAMPLE) for own in (training, held_out))
    training, held_out = sides
    imaginer = Imaginer(model)
    held_out = held_out.take(imaginer.can_draw(held_out.labels))
    return imagined_exhibits(imaginer, training, held_out) if len(held_out) else {}
