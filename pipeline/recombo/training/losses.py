"""The training loss: the paper's three terms, and the additions that the switches turn on."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from recombo.models.compositions import take_from
from recombo.models.entropy import ent_reg, squared_norm
from recombo.models.predictors import LevelPrior
from recombo.models.slot_model import SlotModel
from recombo.training.plan import LossSpec

REPLAY_SLOT_WEIGHT = 0.25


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

    def __init__(
        self,
        model: SlotModel,
        spec: LossSpec,
        label_counts: Mapping[tuple[int, ...], int],
        bf16: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.spec, self._bf16 = model, spec, bf16
        counts = torch.tensor([label_counts[combination] for combination in sorted(label_counts)])
        self.register_buffer("combinations", torch.tensor(sorted(label_counts)))
        self.register_buffer("log_shares", (counts / counts.sum()).log())

    def forward(
        self, inputs: Tensor, targets: Tensor, noise: Tensor, donors: Tensor | None
    ) -> dict[str, Tensor]:
        """Each weighted term, summed over the rows. `donors` is None before replay starts."""
        # An outer region keeps the weights' bf16 copies from one inner region to the next.
        with self._autocast(is_on=False):
            return self._terms(inputs, targets, noise, donors)

    def _terms(
        self, inputs: Tensor, targets: Tensor, noise: Tensor, donors: Tensor | None
    ) -> dict[str, Tensor]:
        model, spec, terms = self.model, self.spec, {}
        targets = model.target.scaled(targets, model.spec)
        with self._autocast():
            slots = model.g(inputs)
        noisy = ent_reg(slots, spec.alpha, noise)
        if (prediction := self._prediction(noisy, targets, spec.seen_softmax)) is not None:
            terms["prediction"] = prediction
        if spec.norm_weight:
            centres = model.f.centres_of(targets) if isinstance(model.f, LevelPrior) else 0
            terms["norm"] = spec.norm_weight * squared_norm(slots - centres)
        if model.h is not None:
            with self._autocast():
                terms["reconstruction"] = spec.reconstruction_weight * model.h.error(noisy, inputs)
            if donors is not None:
                terms["replay"] = self._replay(inputs, targets, slots.detach(), donors)
        return {name: term.sum() for name, term in terms.items()}

    def _autocast(self, is_on: bool = True) -> torch.autocast:
        """For g and h. Slots, distances and losses stay in fp32."""
        return torch.autocast(self.log_shares.device.type, torch.bfloat16, self._bf16 and is_on)

    def _prediction(self, slots: Tensor, targets: Tensor, seen_softmax: bool) -> Tensor | None:
        f, loss = self.model.f, None
        if seen_softmax:
            loss = seen_combination_softmax(f(slots), targets, self.combinations, self.log_shares)
        else:
            loss = self.model.target.loss(f, slots, targets)
        return None if loss is None else self.spec.prediction_weight * loss

    def _replay(self, inputs: Tensor, targets: Tensor, slots: Tensor, donors: Tensor) -> Tensor:
        """Teaches g the combinations that h imagines."""
        model = self.model
        assert model.h is not None
        with torch.no_grad(), self._autocast():
            imagined = model.h.recombine(inputs, slots, donors).float()
        with self._autocast():
            encoded = model.g(imagined)
        drift = squared_norm(encoded - take_from(donors, slots))
        with torch.no_grad():
            targets = model.target.recombined(model.f, targets, slots, donors)
        prediction = self._prediction(encoded, targets, False)
        return drift if prediction is None else prediction + REPLAY_SLOT_WEIGHT * drift
