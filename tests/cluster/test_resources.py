"""GPUs that are counted and do not work, shares of those that do, and DVC's stale lock."""

import json
import os
import sys
import warnings

import pytest
import torch

from processes import running
from recombo.backends.cluster.workers import prepare_process
from recombo.backends.resources import Resources
from recombo.core.params import settings_from
from recombo_stages.relay import serve
from support import refused


def old_driver():
    warnings.warn("CUDA initialization: The NVIDIA driver is too old. Update it.", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("is_available", "capability", "reason"),
    [
        (old_driver, (9, 0), "driver is too old"),
        (lambda: True, (7, 0), "no kernels for compute capability 7.0"),
        (lambda: True, (8, 9), ""),
        (lambda: True, (9, 0), ""),
        (lambda: True, (10, 0), "no kernels for compute capability 10.0"),
        (lambda: True, (13, 0), ""),
    ],
)
def test_only_gpus_that_work_are_used(monkeypatch, is_available, capability, reason):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_86", "sm_90a", "compute_120"])
    found = Resources.detect()
    assert found.gpus == (0 if reason else 2) and bool(found.notes) == bool(reason)
    if reason:
        with refused("train.gpus asks for 1", reason):
            found.check(settings_from({"train.gpus": 1}))
        with refused("cannot use its GPU", reason):
            prepare_process(use_gpu=True)


@pytest.mark.parametrize(
    ("architectures", "capability", "is_usable"),
    [
        (["sm_80", "sm_90"], (12, 0), False),
        (["sm_80", "sm_90", "compute_90"], (12, 0), True),
        (["sm_75"], (8, 9), False),
        (["sm_86"], (8, 0), False),
        (["sm_100a", "compute_100a"], (10, 3), False),
        (["compute_100f"], (10, 3), True),
        (["compute_100f"], (12, 0), False),
        (["gfx90a"], (9, 0), True),
    ],
)
def test_a_newer_gpu_needs_compatible_code(monkeypatch, architectures, capability, is_usable):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda number: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    assert Resources.detect().gpus == is_usable


@pytest.mark.parametrize(
    ("setting", "pieces", "gpus", "share"),
    [
        ("auto", 2, 4, 1),
        ("auto", 6, 2, 0.33),
        ("auto", 40, 1, 0.25),
        ("auto", 2, 0, 0.5),
        (1, 9, 1, 1),
    ],
)
def test_small_fits_share_a_gpu_only_once_each_has_work(setting, pieces, gpus, share):
    assert Resources(64, gpus).share(setting, pieces) == share


def test_tasks_that_the_cores_limit_still_spread_over_all_the_gpus():
    assert Resources(cpus=8, gpus=8).share("auto", 100) == 1


@pytest.mark.parametrize(("gibibytes", "actors"), [(512, 64), (6, 4), (1, 1)])
def test_actors_fill_the_cores_as_far_as_memory_allows(gibibytes, actors):
    resources = Resources(cpus=64, gpus=0, memory=gibibytes << 30)
    assert resources.inference_pool_size(settings_from({})) == (actors, 0)


def test_a_dvc_lock_is_dropped_unless_a_dvc_holds_it(tmp_path):
    lock = tmp_path / ".dvc/tmp/rwlock"
    lock.parent.mkdir(parents=True)

    def survives(content):
        lock.write_text(content)
        with open(os.devnull, "w") as log:
            assert serve(["true"], tmp_path, log, lambda stage: 0) == 0
        return lock.exists()

    def held_by(pid):
        return json.dumps({"write": {"outputs/train": {"pid": pid, "cmd": "dvc repro"}}})

    for name in ("dvc", "stranger"):
        waiting = [sys.executable, "-c", "import time; print('up', flush=True); time.sleep(60)"]
        with running([*waiting, name], tmp_path / "log") as holder:
            holder.printed("up")
            assert survives(held_by(holder.process.pid)) == (name == "dvc")
    assert not survives('{"write": {"outp')
