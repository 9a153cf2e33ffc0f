"""The training losses of g, h and f, and of the sequence models."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from recombo.data.grid import Unordered
from recombo.data.kinds.text import END, FIRST_WORD, PAD
from recombo.data.lazy import blocks
from recombo.data.schema import evenly_spaced
from recombo.nn.compositions import swap_slots
from recombo.nn.layers import LevelPrior
from recombo.nn.model import EntropyRegularizer, SlotModel
from recombo.nn.search import pairwise_squared_distances, squared_norm
from recombo.training.batches import Examples
from recombo.training.config import LossSpec
from recombo.training.networks import SlotNetwork
from recombo.training.sequences import PrimitiveFunctionModel, Seq2Seq, SequenceModel, Spans

# The weight of replay's slot error, when there is also a prediction loss.
REPLAY_SLOT_WEIGHT = 0.25
# The softmax through h: its weight beside the squared error, what divides the squared distances to
# give its logits, and the most seen combinations that it runs over.
_DECODER_SOFTMAX_WEIGHT = 30.0
_DECODER_TEMPERATURE = 10.0
_MAX_DECODED = 512
_ALIGNMENT_EXPONENT = 4
_MIN_ALIGNMENT = 1e-3
_BLOCK_ROWS = 4096


def seen_combination_softmax(
    logits: list[Tensor], labels: Tensor, combinations: Tensor, log_frequencies: Tensor
) -> Tensor:
    """Cross-entropy of each row over the training combinations only, with logit adjustment.

    Each combination's log frequency is added to its logit, so a slot gains nothing by learning
    which combinations occur. `logits` has a (rows, levels) tensor for each factor, `labels` is
    (rows, factors), `combinations` is (count, factors) and `log_frequencies` is (count,).
    """
    # (count, rows): gathering whole rows of a matrix is several times faster than columns.
    joint_logits = log_frequencies[:, None]
    true_logits = torch.zeros((), device=labels.device)
    for k, factor_logits in enumerate(logits):
        joint_logits = joint_logits + factor_logits.T.contiguous()[combinations[:, k]]
        true_logits = true_logits + factor_logits.gather(1, labels[:, k, None])[:, 0]
    # The smallest log frequency replaces that of the true combination. Neither has a gradient.
    return joint_logits.logsumexp(0) - true_logits - log_frequencies.min()


class TrainingLoss(SlotModel):
    """The paper's loss on the modules of a network, with the additions of the full recipe."""

    combinations: Tensor
    log_frequencies: Tensor

    def __init__(
        self,
        network: SlotNetwork,
        spec: LossSpec,
        label_counts: Mapping[tuple[int, ...], int],
        bf16: bool = False,
    ) -> None:
        super().__init__(
            network.g,
            network.h,
            network.f,
            EntropyRegularizer(spec.alpha, spec.norm_weight),
            reconstruction_weight=spec.reconstruction_weight,
            prediction_weight=spec.prediction_weight,
        )
        self._architecture = network.spec
        self._target = network.target
        self._has_seen_softmax = spec.seen_softmax
        self._bf16 = bf16
        orders = Unordered(network.spec.unordered).orders(network.spec.slots)
        self._other_orders = [order.tolist() for order in orders[1:]]
        for order in self._other_orders:
            label_counts = {
                **label_counts,
                **{tuple(c[k] for k in order): n for c, n in label_counts.items()},
            }
        combinations = sorted(label_counts)
        counts = torch.tensor([label_counts[combination] for combination in combinations])
        self.register_buffer("combinations", torch.tensor(combinations))
        self.register_buffer("log_frequencies", (counts / counts.sum()).log())
        self._decoded = evenly_spaced(len(combinations), _MAX_DECODED)

    def forward(  # type: ignore[override]
        self, inputs: Tensor, targets: Tensor, noise: Tensor, donors: Tensor | None
    ) -> dict[str, Tensor]:
        """Returns each weighted term, summed over the rows. Replay is off if `donors` is None."""
        # The outer autocast region keeps the weights' bf16 copies cached between the inner ones.
        with self._autocast(enabled=False):
            targets = self._target.scaled(targets, self._architecture)
            with self._autocast():
                slots = self.g(inputs)
            if self._architecture.product_rank:
                terms = self._supervised_terms(slots, self.regularizer(slots, noise), targets)
                terms |= self._centre_terms(inputs, targets, noise)
            else:
                terms = self._loss_terms(inputs, targets, slots, noise)
            if self.h is not None and donors is not None:
                terms["replay"] = self._replay_loss(inputs, targets, slots.detach(), donors).mean()
        return {name: len(inputs) * term for name, term in terms.items()}

    def _centre_terms(self, x: Tensor, y: Tensor, noise: Tensor) -> dict[str, Tensor]:
        """h's loss at the levels' centres, which is where the exact search evaluates it.

        The product term reads noisy slots, with α in units of their own size. That keeps it near
        zero unless many combinations agree on it.
        """
        centres, product = self.f.centres_of(y).detach(), self.h.product
        additive = self.h.parts(centres).sum(1)
        noisy = self.regularizer(centres, noise * product.scales)
        terms = {"reconstruction": squared_norm(additive + product(noisy) - x).mean()}
        if self._has_seen_softmax:
            seen = self.combinations[self._decoded]
            others = pairwise_squared_distances(x, self.h(self.f.centres_of(seen).detach()))
            others = others.masked_fill((y[:, None] == seen).all(2), torch.inf)
            own = squared_norm(additive + product(centres) - x)
            logits = torch.cat([own[:, None], others], 1) / -_DECODER_TEMPERATURE
            terms["decoder_softmax"] = -_DECODER_SOFTMAX_WEIGHT * logits.log_softmax(1)[:, 0].mean()
        return {name: self.reconstruction_weight * term for name, term in terms.items()}

    def _supervised_terms(self, slots: Tensor, noisy: Tensor, y: Tensor) -> dict[str, Tensor]:
        """With unordered factors, the mean over all permutations of the labels."""
        terms = self._terms_in_order(slots, noisy, y)
        if not self._other_orders:
            return terms
        mirrors = [torch.stack([y[:, k] for k in order], 1) for order in self._other_orders]
        by_order = [terms, *(self._terms_in_order(slots, noisy, mirror) for mirror in mirrors)]
        return {name: torch.stack([t[name] for t in by_order]).mean() for name in terms}

    def _terms_in_order(self, slots: Tensor, noisy: Tensor, y: Tensor) -> dict[str, Tensor]:
        terms = {}
        if (prediction := self._prediction_loss(noisy, y, self._has_seen_softmax)) is not None:
            terms["prediction"] = prediction.mean()
        if self.regularizer.weight:
            centres = self.f.centres_of(y) if isinstance(self.f, LevelPrior) else 0
            terms["norm"] = self.regularizer.penalty(slots - centres)
        return terms

    def _reconstruction_error(self, slots: Tensor, x: Tensor) -> Tensor:
        with self._autocast():
            return self.h.error(slots, x)

    def _autocast(self, enabled: bool = True) -> torch.autocast:
        """Mixed precision for g and h. Slots, distances and losses stay in fp32."""
        device_type = self.log_frequencies.device.type
        return torch.autocast(device_type, torch.bfloat16, enabled=self._bf16 and enabled)

    def _prediction_loss(self, slots: Tensor, targets: Tensor, seen_softmax: bool) -> Tensor | None:
        """The weighted loss of f on each row, or None if f takes no part in training."""
        loss: Tensor | None
        if seen_softmax:
            logits = self.f(slots)
            loss = seen_combination_softmax(
                logits, targets, self.combinations, self.log_frequencies
            )
        else:
            loss = self._target.loss(self.f, slots, targets)
        return None if loss is None else self.prediction_weight * loss

    def _replay_loss(
        self, inputs: Tensor, targets: Tensor, slots: Tensor, donors: Tensor
    ) -> Tensor:
        """Generative replay: trains g on new combinations that h makes by swapping slots."""
        with torch.no_grad(), self._autocast():
            generated = self.h.recombine(inputs, slots, donors).float()
        with self._autocast():
            encoded = self.g(generated)
        slot_error = squared_norm(encoded - swap_slots(donors, slots))
        with torch.no_grad():
            targets = self._target.recombined(self.f, targets, slots, donors)
        prediction = self._prediction_loss(encoded, targets, seen_softmax=False)
        return slot_error if prediction is None else prediction + REPLAY_SLOT_WEIGHT * slot_error


def alignment_prior(examples: Examples, vocabulary_sizes: tuple[int, ...]) -> Tensor:
    """Weights (input words, output symbols), from the correlation of their presence in a row.

    Each symbol's best word gets about 1. Where two words always occur together, as `around` and
    `left` may, either could carry the meaning. This favours the one that also explains the symbol
    elsewhere.
    """
    pair_counts = np.zeros(vocabulary_sizes)
    word_counts, symbol_counts = (np.zeros(size) for size in vocabulary_sizes)
    for inputs, targets in zip(
        blocks(examples.inputs, _BLOCK_ROWS), blocks(examples.targets, _BLOCK_ROWS), strict=True
    ):
        has_word, has_symbol = (np.zeros((len(inputs), size)) for size in vocabulary_sizes)
        np.put_along_axis(has_word, inputs, values=1, axis=1)
        np.put_along_axis(has_symbol, targets, values=1, axis=1)
        pair_counts += has_word.T @ has_symbol
        word_counts += has_word.sum(0)
        symbol_counts += has_symbol.sum(0)
    # Pearson correlation of binary variables (the phi coefficient).
    rows = len(examples.inputs)
    covariance = rows * pair_counts - np.outer(word_counts, symbol_counts)
    variances = np.outer(word_counts * (rows - word_counts), symbol_counts * (rows - symbol_counts))
    correlation = (covariance / (np.sqrt(variances) + 1e-9)).clip(min=0)
    correlation[:FIRST_WORD] = correlation[:, :FIRST_WORD] = 0
    correlation[END, END] = 1
    relative = correlation / (correlation.max(0) + 1e-9)
    return torch.tensor(_MIN_ALIGNMENT + relative**_ALIGNMENT_EXPONENT, dtype=torch.float32)


class SequenceLoss(nn.Module):
    """Negative log-likelihood, with entropy regularization for the primitive/function model."""

    alignment: Tensor

    def __init__(self, model: SequenceModel, spec: LossSpec, examples: Examples) -> None:
        super().__init__()
        self.model = model
        self.spec = spec
        self.regularizer = EntropyRegularizer(spec.alpha, spec.norm_weight)
        sizes = model.spec.levels
        prior = alignment_prior(examples, sizes) if spec.alignment else torch.ones(sizes)
        self.register_buffer("alignment", prior)

    def forward(
        self, tokens: Tensor, targets: Tensor, noise: Tensor, spans: Spans | None
    ) -> dict[str, Tensor]:
        """Returns each weighted term. `tokens` and `targets` are padded, each (rows, length)."""
        spans = spans or [(len(targets), slice(0, targets.shape[1]))]
        if isinstance(self.model, Seq2Seq):
            return {"prediction": _teacher_forcing_loss(self.model, tokens, targets, spans)}
        assert isinstance(self.model, PrimitiveFunctionModel)
        vectors = self.model.g(tokens)
        noisy = self.regularizer(vectors, noise[:, : tokens.shape[1]])
        parts = self.model.split_vectors(vectors * (tokens != PAD)[..., None])
        # λ weighs the mean square, so that primitive and function vectors count equally.
        norm = torch.stack([squared_norm(part).sum() / part.shape[2] for part in parts]).sum()
        prediction = self._negative_log_likelihood(self.model, noisy, tokens, targets, spans)
        return {
            "prediction": self.spec.prediction_weight * prediction,
            "norm": self.spec.norm_weight * norm,
        }

    def _negative_log_likelihood(
        self,
        model: PrimitiveFunctionModel,
        vectors: Tensor,
        tokens: Tensor,
        targets: Tensor,
        spans: Spans,
    ) -> Tensor:
        primitives, functions = model.split_vectors(vectors)
        keys, state = model.reader(functions, tokens != PAD)
        word_outputs = model.lexicon(primitives).softmax(2) * self.alignment[tokens]
        total = keys.new_zeros(())
        for rows, steps in spans:
            span_targets = targets[:rows, steps, None]
            decoder_inputs = keys.new_zeros(span_targets.shape)
            attention, _, state = model.attend(decoder_inputs, state, keys, tokens != PAD)
            probabilities = (attention @ word_outputs[:rows]).gather(2, span_targets)
            total = total - ((probabilities + 1e-12).log() * (span_targets != PAD)).sum()
        return total


def _teacher_forcing_loss(model: Seq2Seq, tokens: Tensor, targets: Tensor, spans: Spans) -> Tensor:
    keys, state = model.reader(model.words(tokens), tokens != PAD)
    previous = pad(targets, (1, 0), value=PAD)
    total = keys.new_zeros(())
    for rows, steps in spans:
        logits, _, state = model.step(previous[:rows, steps], state, keys, tokens != PAD)
        total = total + cross_entropy(
            logits.flatten(0, 1), targets[:rows, steps].flatten(), ignore_index=PAD, reduction="sum"
        )
    return total
