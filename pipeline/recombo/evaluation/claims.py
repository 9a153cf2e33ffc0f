"""The paper's claims about slots, measured on the final model and on each tuning trial."""

from typing import Any

import numpy as np
import torch

from recombo.data.lazy import blocks
from recombo.data.schema import Samples
from recombo.evaluation.information import own_and_others, slot_information
from recombo.experiment.study import Study
from recombo.experiment.study_data import working_splits
from recombo.models.entropy import ent_reg
from recombo.models.probes import best_slots
from recombo.models.slot_model import SlotModel
from recombo.serving.bundle import Bundle, load_bundle

# The probes number the square of the factors.
MOST_FACTORS, _ROWS = 6, 1600


def information_of(bundle: Bundle, samples: Samples, with_noise: bool = False) -> np.ndarray:
    model, samples = bundle.model(), samples.at_most(_ROWS)
    assert isinstance(model, SlotModel)
    slots = torch.cat([model.g(model.scaled(block)) for block in blocks(samples.inputs, 500)])
    if not model.target.uses_labels:
        slots = slots[:, best_slots(slots, torch.tensor(samples.labels))]
    if with_noise:
        noise = torch.randn(slots.shape, generator=torch.Generator().manual_seed(0))
        slots = ent_reg(slots, bundle.plan.loss.alpha, noise)
    return slot_information(slots[:, :MOST_FACTORS].numpy(), samples.labels[:, :MOST_FACTORS])


def measured_fits(study: Study, rows: Samples) -> list[dict[str, Any]]:
    """The final model beside its ablations of λ and α. Empty without any."""
    names = [n for n in study.settings.ablations if n in ("no_entropy", "no_norm", "no_noise")]
    fits = []
    for name in ["model", *names] if names else []:
        bundle = load_bundle(study.outputs / "train/0" / name)
        weights = {"lambda": bundle.plan.loss.norm_weight, "alpha": bundle.plan.loss.alpha}
        fits.append({"name": name, **weights, "measures": _measures(bundle, rows)})
    return fits


def _measures(bundle: Bundle, rows: Samples) -> tuple[float | None, float | None, float | None]:
    noisy = own_and_others(information_of(bundle, rows, with_noise=True))[1]
    return *own_and_others(information_of(bundle, rows)), noisy


def measured_trials(study: Study, trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first repeat's trials. Those that finished have their information, on validation rows."""
    finished = [n for n, trial in enumerate(trials) if trial["outcome"] == "finished"]
    winner = max(finished, key=lambda n: trials[n]["val_unseen"], default=None)
    rows = working_splits(study, 0).read(0, ["val_seen", "val_unseen"])
    described = []
    for number, trial in enumerate(trials):
        own = others = noisy = None
        folder = study.outputs / "tune/trials" / str(number)
        if rows.schema.factors and folder.is_dir():
            own, others, noisy = _measures(load_bundle(folder), rows)
        measures = {"own": own, "others": others, "noisy_others": noisy}
        described.append({**trial, "number": number, "is_winner": number == winner, **measures})
    return described
