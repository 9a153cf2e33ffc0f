"""The training loss: the paper's three terms, and the additions that the switches turn on."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from recombo.models.compositions import take_from
from recombo.models.entropy import ent_reg, squared_norm
from recombo.models.predictors import LevelPrior
from recombo.models.slot_model import SlotModel
from recombo.training.plan import LossSpec

REPLAY_SLOT_WEIGHT = 0.25


def factor_cross_entropy(logits: list[Tensor], labels: Tensor) -> Tensor:
    per_factor = [cross_entropy(z, labels[:, k], reduction="none") for k, z in enumerate(logits)]
    return torch.stack(per_factor).sum(0)


def seen_combination_softmax(
    logits: list[Tensor], labels: Tensor, combinations: Tensor, log_shares: Tensor
) -> Tensor:
    """Cross-entropy over the training combinations, with their frequencies given away.

    A slot then gains nothing by learning which combinations occur.
    """
    joint, own = log_shares, torch.zeros((), device=labels.device)
    for k, z in enumerate(logits):
        joint = joint + z[:, combinations[:, k]]
        own = own + z.gather(1, labels[:, k, None])[:, 0]
    # The smallest log share stands in for the row's own. Neither has a gradient.
    return joint.logsumexp(1) - own - log_shares.min()


class TrainingLoss(nn.Module):
    """A module, so that DDP sees every use of the model's weights in one forward pass."""

    combinations: Tensor
    log_shares: Tensor

    def __init__(self, model: SlotModel, spec: LossSpec, training_labels: Tensor) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        combinations, counts = training_labels.unique(dim=0, return_counts=True)
        self.register_buffer("combinations", combinations)
        self.register_buffer("log_shares", (counts / counts.sum()).log())

    def forward(
        self, inputs: Tensor, labels: Tensor, noise: Tensor, donors: Tensor | None
    ) -> dict[str, Tensor]:
        """Each weighted term, summed over the rows. `donors` is None before replay starts."""
        model, spec = self.model, self.spec
        slots = model.g(inputs)
        noisy = ent_reg(slots, spec.alpha, noise)
        terms = {"prediction": spec.prediction_weight * self._prediction(model.f(noisy), labels)}
        if spec.norm_weight:
            centres = model.f.centres_of(labels) if isinstance(model.f, LevelPrior) else 0
            terms["norm"] = spec.norm_weight * squared_norm(slots - centres)
        if model.h is not None:
            terms["reconstruction"] = spec.reconstruction_weight * model.h.error(noisy, inputs)
            if donors is not None:
                with torch.no_grad():
                    imagined = model.h.recombine(inputs, slots, donors)
                terms["replay"] = self._replay(
                    imagined, take_from(donors, slots.detach()), take_from(donors, labels)
                )
        return {name: term.sum() for name, term in terms.items()}

    def _prediction(self, logits: list[Tensor], labels: Tensor) -> Tensor:
        if self.spec.seen_softmax:
            return seen_combination_softmax(logits, labels, self.combinations, self.log_shares)
        return factor_cross_entropy(logits, labels)

    def _replay(self, imagined: Tensor, slots: Tensor, labels: Tensor) -> Tensor:
        """Teaches g the combinations that h imagines."""
        encoded = self.model.g(imagined)
        prediction = factor_cross_entropy(self.model.f(encoded), labels)
        drift = squared_norm(encoded - slots)
        return self.spec.prediction_weight * prediction + REPLAY_SLOT_WEIGHT * drift
