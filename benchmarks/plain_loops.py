"""The baselines: what a competent user of PyTorch would write, for the same networks and losses."""

from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from recombo.data.grid import count_combinations
from recombo.models.optimizer import one_cycle
from recombo.models.slot_model import SlotModel
from recombo.search.objective import SearchSpec, search_objective
from recombo.training.examples import Examples
from recombo.training.loop import REPLAY_START
from recombo.training.losses import TrainingLoss
from recombo.training.plan import FitPlan


def autograd_search(model: SlotModel, stored: np.ndarray, spec: SearchSpec) -> Iterator[Tensor]:
    """The slots after each step of Adam on one batch, with the weights frozen."""
    inputs = model.scaled(stored)
    start = model.g(inputs)
    slots = start.clone().requires_grad_()
    adam = torch.optim.Adam([slots], spec.learning_rate)
    for _ in range(spec.steps):
        adam.zero_grad()
        search_objective(model, slots, inputs, spec).sum().backward()
        adam.step()
        yield start.lerp(slots.detach(), spec.stride)


def eager_fit(plan: FitPlan, examples: Examples, device: str) -> SlotModel:
    torch.manual_seed(plan.seed)
    model = SlotModel(plan.model)
    model.scaler.fit(examples.inputs)
    loss = TrainingLoss(model, plan.loss, count_combinations([examples.targets])).to(device)
    rows = TensorDataset(torch.tensor(examples.inputs), torch.tensor(examples.targets))
    loader = DataLoader(rows, plan.batch_size, shuffle=True, drop_last=True)
    adam = torch.optim.AdamW(model.parameters(), plan.learning_rate, weight_decay=plan.weight_decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(adam, lambda n: one_cycle((n + 0.5) / plan.steps))
    own = torch.arange(plan.batch_size, device=device)
    donors = torch.stack([own, own ^ 1], 1)
    for step, (stored, labels) in zip(
        range(plan.steps), chain.from_iterable(repeat(loader)), strict=False
    ):
        noise = torch.randn(plan.batch_size, *plan.model.noise_shape, device=device)
        is_replaying = plan.loss.replay and step >= REPLAY_START * plan.steps
        inputs = model.scaler(stored.to(device))
        terms = loss(inputs, labels.to(device), noise, donors if is_replaying else None)
        adam.zero_grad()
        (sum(terms.values()) / plan.batch_size).backward()
        adam.step()
        schedule.step()
    return model.eval().requires_grad_(False)
