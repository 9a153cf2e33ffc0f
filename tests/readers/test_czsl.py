"""A small imitation of the folders that MIT-States, UT-Zappos and C-GQA come in."""

import os
from itertools import product

import numpy as np
import pytest
import torch
from PIL import Image

import recombo
from recombo.core.params import load_settings
from support import QUICK, command, label_names, loaded, refused

ATTRIBUTES, OBJECTS = ("old", "wet", "Faux.Fur", "ripe"), ("car", "tea_pot", "dog", "fig", "hat")
PAIRS = list(product(ATTRIBUTES, OBJECTS))
UNSEEN = {"val": PAIRS[1::9], "test": PAIRS[0::6]}
TRAINING = [pair for pair in PAIRS if pair not in UNSEEN["val"] + UNSEEN["test"]]
METADATA = "metadata_compositional-split-natural.t7"


def write_data_set(folder, separator="_"):
    random, records = np.random.default_rng(0), []
    lists = {"train": TRAINING, **{name: TRAINING[::2] + UNSEEN[name] for name in UNSEEN}}
    (folder / "compositional-split-natural").mkdir(parents=True)
    for name, pairs in lists.items():
        text = "".join(f"{attribute} {thing}\r\n" for attribute, thing in pairs)
        (folder / f"compositional-split-natural/{name}_pairs.txt").write_text(text)
        for (attribute, thing), take in product(pairs, range(8 if name == "train" else 3)):
            pixels = random.integers(0, 40, (10, 8, 3), np.uint8)
            pixels[:, 2 * ATTRIBUTES.index(attribute), 0] = pixels[
                2 * OBJECTS.index(thing), :, 1
            ] = 250
            path = folder / "images" / f"{attribute}{separator}{thing}" / f"{name}{take}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
            image = f"{attribute}_{thing}/{path.name}"
            records.append({"image": image, "attr": attribute, "obj": thing, "set": name})
    unused = [{"attr": "NA", "set": "train"}, {"set": "NA"}, {"obj": "unlisted"}]
    records += [records[0] | {"image": "absent.png"} | change for change in unused]
    torch.save(records, folder / METADATA, _use_new_zipfile_serialization=False)
    return records


def test_one_call_gives_the_fields_figures_on_the_published_split(tmp_path):
    write_data_set(tmp_path / "states")
    with pytest.warns(UserWarning, match="Left out the 30 validation image"):
        metrics = recombo.run(tmp_path / "study", {**QUICK, "data.path": "../states"})
    closed, open_world = metrics["model"]["closed_world"], metrics["model"]["open_world"]
    assert set(closed) == {"best_seen", "best_unseen", "best_harmonic_mean", "area"}
    assert closed["best_unseen"] >= open_world["best_unseen"] > 0.8
    trained = recombo.load(tmp_path / "study/outputs/model").stored
    assert {tuple(trained.schema.names_of(c)) for c in trained.training_combinations} == set(
        TRAINING
    )


def test_init_needs_no_flag_but_the_folder(tmp_path):
    write_data_set(tmp_path / "states")
    command("recombo", "init", "study", "--data", "states", cwd=tmp_path)
    settings = load_settings(tmp_path / "study/params.yaml")
    assert (settings.data.factors, settings.split.column) == (["attr", "obj"], "set")


@pytest.mark.parametrize("separator", ["_", " "])
@pytest.mark.parametrize("factors", ["attr,obj", "state,thing", "obj,attr"])
def test_the_folders_as_downloaded_and_any_factor_names_give_the_same_rows(
    tmp_path, separator, factors
):
    records = write_data_set(tmp_path, separator)[:-3]
    order = -1 if factors == "obj,attr" else 1
    expected = [(record["attr"], record["obj"])[::order] for record in records]
    assert label_names(loaded(tmp_path, factors).samples) == expected


def test_what_the_published_split_cannot_test_fairly_is_left_out_with_a_note(tmp_path):
    records = write_data_set(tmp_path)
    tested = next(record for record in records if record["set"] == "test")
    images = tmp_path / "images"
    (images / records[0]["image"]).write_bytes((images / tested["image"]).read_bytes())
    (images / "new.png").write_bytes((images / records[1]["image"]).read_bytes())
    torch.save(
        [*records, tested | {"attr": "new", "obj": "car", "image": "new.png"}], tmp_path / METADATA
    )
    with (tmp_path / "compositional-split-natural/test_pairs.txt").open("a") as file:
        file.write("new car")
    dataset = loaded(tmp_path, "attr,obj", column="set")
    assert (dataset.split_column == "train").sum() == 8 * len(TRAINING) - 1
    assert len(dataset.originals) == len(dataset.samples)
    assert "1 of 34 test image(s)" in dataset.notes[1] and "1 training image" in dataset.notes[-1]


def test_pickled_code_is_refused_and_never_runs(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save([*write_data_set(tmp_path), MakesFolder()], tmp_path / METADATA)
    with refused(METADATA, "could run code"):
        loaded(tmp_path, "attr,obj")
    assert not (tmp_path / "ran").exists()


def test_each_missing_or_broken_part_is_named(tmp_path):
    records, pairs = (
        write_data_set(tmp_path),
        tmp_path / "compositional-split-natural/val_pairs.txt",
    )
    (tmp_path / "images" / records[0]["image"]).unlink()
    with refused(records[0]["image"], "is missing"):
        loaded(tmp_path, "attr,obj")
    torch.save({"image": []}, tmp_path / METADATA)
    with refused("list of dicts"):
        loaded(tmp_path, "attr,obj")
    pairs.write_text("old car\nvery old car\n")
    with refused("val_pairs.txt, line 2"):
        loaded(tmp_path, "attr,obj")
    pairs.unlink()
    with refused("val_pairs.txt is missing"):
        loaded(tmp_path, "attr,obj")
