"""Speed baselines: ordinary PyTorch search and training loops, for the same networks and losses."""

from collections.abc import Iterator
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, TensorDataset

from recombo.data.grid import count_combinations
from recombo.nn.search import Objective, squared_norm
from recombo.training.batches import Examples
from recombo.training.config import SearchSpec, TrainConfig
from recombo.training.loop import REPLAY_START
from recombo.training.losses import TrainingLoss
from recombo.training.networks import SlotNetwork
from recombo.training.optimizer import one_cycle


def autograd_search(
    model: SlotNetwork, raw_inputs: np.ndarray, spec: SearchSpec
) -> Iterator[Tensor]:
    """Optimize one batch's slots with Adam, on the memory objective. Yield them after each step."""
    inputs = model.preprocess(raw_inputs)
    start = model.g(inputs)
    slots = start.clone().requires_grad_()
    objective = Objective(model.h, model.memory)
    optimizer = torch.optim.Adam([slots], spec.learning_rate)
    for _ in range(spec.steps):
        optimizer.zero_grad()
        errors = spec.reconstruction_weight * objective.error(slots, inputs)
        distances = squared_norm(slots - objective.nearest(slots.detach()))
        (errors + spec.weight * distances).sum().backward()
        optimizer.step()
        yield start.lerp(slots.detach(), spec.stride)


def eager_fit(plan: TrainConfig, examples: Examples, device: str) -> SlotNetwork:
    """Train a model in eager mode, with a DataLoader, AdamW and a one-cycle schedule."""
    torch.manual_seed(plan.seed)
    model = SlotNetwork(plan.model)
    model.scaler.fit(examples.inputs)
    loss = TrainingLoss(model, plan.loss, count_combinations([examples.targets])).to(device)
    dataset = TensorDataset(torch.tensor(examples.inputs), torch.tensor(examples.targets))
    loader = DataLoader(dataset, plan.batch_size, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(
        model.parameters(), plan.learning_rate, weight_decay=plan.weight_decay
    )
    scheduler = LambdaLR(optimizer, lambda step: one_cycle(step, plan.steps))
    # Replay takes each row's first slot from the row itself, and its second from its neighbour.
    indices = torch.arange(plan.batch_size, device=device)
    donors = torch.stack([indices, indices ^ 1], 1)
    batches = chain.from_iterable(repeat(loader))
    for step, (raw_inputs, labels) in enumerate(islice(batches, plan.steps)):
        noise = torch.randn(plan.batch_size, *plan.model.noise_shape, device=device)
        is_replaying = plan.loss.replay and step >= REPLAY_START * plan.steps
        inputs = model.scaler(raw_inputs.to(device))
        terms = loss(inputs, labels.to(device), noise, donors if is_replaying else None)
        optimizer.zero_grad()
        (sum(terms.values()) / plan.batch_size).backward()
        optimizer.step()
        scheduler.step()
    return model.eval().requires_grad_(False)
