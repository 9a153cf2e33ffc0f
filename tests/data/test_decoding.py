"""A large set of files is decoded in parallel, and only by `generate`."""

from pathlib import Path

import numpy as np
import pytest

from recombo.core.params import settings_from
from recombo.data import lazy
from recombo.data.kinds import KINDS, base
from recombo.data.loading.files import load_dataset
from recombo.data.schema import InputSpec
from recombo.data.study import Study
from recombo.steps.prepare import generate
from support import write_images, write_recordings


@pytest.fixture(params=[write_images, write_recordings])
def settings(request, tmp_path):
    return settings_from(request.param(tmp_path / "files"))


@pytest.mark.parametrize(("chunk_bytes", "is_large"), [(1 << 20, False), (1500, True)])
def test_only_a_large_set_is_decoded_in_waves_of_tasks(
    settings, monkeypatch, chunk_bytes, is_large
):
    waves = []

    def side_by_side(functions):
        waves.append(len(functions))
        return {key: function() for key, function in functions.items()}

    monkeypatch.setattr(base, "_CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(base, "_CHUNKS_AT_ONCE", 16)
    found = load_dataset(settings.data, None, Path(), side_by_side).samples.inputs
    np.testing.assert_array_equal(found, load_dataset(settings.data, None, Path()).samples.inputs)
    assert 1 < len(waves) < sum(waves) and max(waves) <= 16 if is_large else not waves


def test_later_stages_get_the_originals_without_converting_them(settings, tmp_path, monkeypatch):
    study, whole = Study(tmp_path, settings), load_dataset(settings.data, None, Path())
    generate(study, None, lambda done, total: None)
    spec = InputSpec.from_json(study.load("inputs.json"))
    monkeypatch.delattr(type(KINDS[spec.kind]), "to_array")
    dataset = study.dataset(spec)
    assert dataset.all_ids == whole.all_ids
    for row in (0, -1):
        ours, theirs = (d.originals[row]() for d in (dataset, whole))
        assert ours == theirs if spec.kind == "image" else np.array_equal(ours[0], theirs[0])


def test_rows_on_disk_are_read_in_any_order(monkeypatch):
    monkeypatch.setattr(lazy, "SPILL_BYTES", 100)
    monkeypatch.setattr(lazy, "_PAGE_BYTES", 100)
    random = np.random.default_rng(0)
    array = random.normal(size=(200, 3, 2)).astype(np.float32)
    stored = lazy.collect(np.split(array, 10))
    assert isinstance(stored, lazy.LazyRows)
    for rows in (slice(None), slice(None, None, -7), random.integers(0, 200, 300), [199]):
        np.testing.assert_array_equal(stored[rows], array[rows])
