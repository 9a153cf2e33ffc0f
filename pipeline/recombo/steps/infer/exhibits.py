"""What the report shows of the first repeat's networks, as plain values that it can draw."""

from typing import Any

import numpy as np

from recombo.core.files import read_json
from recombo.data.kinds import KINDS
from recombo.data.schema import Samples
from recombo.evaluation import claims, pictures
from recombo.experiment.study import Study
from recombo.experiment.study_data import working_splits
from recombo.models.slot_model import SlotModel
from recombo.serving.bundle import Bundle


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
    }
