"""Small made-up data sets, and short ways to run recombo on them."""

import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

from recombo import RecomboError
from recombo.core.files import file_hash
from recombo.core.params import load_settings, settings_from
from recombo.data.generation import generate_repeats
from recombo.data.loading.files import load_dataset
from recombo.data.parquet import write_parts
from recombo.data.schema import InputSpec, Samples, Schema
from recombo.data.shards import Shards
from recombo.data.study import Study
from recombo.training.batches import Examples
from recombo.training.loop import train_network
from recombo.training.planner import Planner
from tiny_encoders import write_encoder as write_encoder

CHECKOUT = Path(__file__).parent.parent
SCRIPTS = Path(sys.executable).parent
QUICK = {"tune.trials": 2, "tune.steps": 40, "train.steps": 120, "model.hidden": 32} | {
    "embed.model": "none",
    "methods.folds": 2,
    "model.finetune": False,
}
SHAPES = ("circle", "heart", "square", "star")
COLORS = ("blue", "green", "red", "yellow")


def additive_samples(counts=(4, 4), rows_each=20, features=12, noise=0.3):
    """Each level adds a vector of its own."""
    random = np.random.default_rng(0)
    labels = np.array(list(product(*map(range, counts)))).repeat(rows_each, 0)
    inputs = sum(random.normal(size=(n, features))[labels[:, k]] for k, n in enumerate(counts))
    inputs = (inputs + noise * random.normal(size=inputs.shape)).round(4)
    return samples_of(labels, inputs, counts)


def samples_of(labels, inputs, counts, groups=None):
    factors = {f"f{k}": tuple(map(str, range(count))) for k, count in enumerate(counts)}
    ids = np.array([f"row-{row}" for row in range(len(labels))], object)
    sources = ids if groups is None else np.array(list(map(str, groups)), object)
    schema = Schema(factors, InputSpec("table", inputs.shape[1:]))
    return Samples(schema, ids, sources[:, None], labels, inputs.astype(np.float32))


def write_samples(path, samples):
    write_parts(path, iter([samples]))


def write_table(path, shapes=SHAPES, colors=COLORS):
    samples = additive_samples((len(shapes), len(colors)))
    frame = pd.DataFrame(samples.inputs).add_prefix("x")
    frame["shape"] = np.array(shapes)[samples.labels[:, 0]]
    frame["color"] = np.array(colors)[samples.labels[:, 1]]
    frame.to_csv(path, index=False)
    return frame


def write_images(folder, takes=6):
    """A bar at one of four heights, in one of three colours: {place}_{color}_{take}.png."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for place, (channel, color), take in product(range(4), enumerate("rgb"), range(takes)):
        pixels = random.integers(0, 30, (12, 12, 3), np.uint8)
        pixels[3 * place : 3 * place + 3, :, channel] = 230
        Image.fromarray(pixels).save(folder / f"{place}_{color}_{take}.png")
    return {"data.path": str(folder), "data.pattern": "{place}_{color}_{take}.png"} | {
        "data.factors": "place,color"
    }


def chord(pitches, rate=8000, seconds=0.3):
    times = np.arange(round(rate * seconds)) / rate
    return sum(0.3 * np.sin(2 * np.pi * pitch * times) for pitch in pitches)


def write_recordings(folder, takes=6):
    """A low and a high tone at once: {low}_{high}_{take}.wav."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for low, high, take in product((200, 400, 600, 800), (1500, 2200, 3000), range(takes)):
        wave = chord([low, high])
        wave += 0.01 * random.normal(size=len(wave))
        soundfile.write(folder / f"{low}_{high}_{take}.wav", wave, 8000)
    return {"data.path": str(folder), "data.pattern": "{low}_{high}_{take}.wav"} | {
        "data.factors": "low,high"
    }


def loaded(path, factors="shape,color", column=None, **data):
    keys = {"path": str(path), "factors": factors, **data}
    settings = settings_from({f"data.{key}": value for key, value in keys.items()})
    return load_dataset(settings.data, column, Path())


def label_names(samples):
    return [tuple(samples.schema.names_of(row)) for row in samples.labels]


def generated(overrides):
    return next(generate_repeats(settings_from(overrides), Path()))


def study_in(folder, overrides=None):
    return Study(folder, load_settings(folder / "params.yaml", overrides))


def fitted(plan, samples):
    return train_network(plan, Examples.from_samples(samples, plan.model.target))


def as_shards(path, samples, memory_mib=256):
    write_samples(path, samples)
    return Shards((path,), (file_hash(path),), memory_mib)


def write_pairs(folder):
    """A small language in which `dax` is trained alone and tested in company."""
    verbs = {word: word.upper() for word in ("hop", "sit", "nod", "spin", "clap", "wave", "dax")}
    clauses = {
        verb + adverb: [action] * times
        for verb, action in verbs.items()
        for adverb, times in (("", 1), (" twice", 2))
    }
    commands = clauses | {
        f"{first} {link} {second}": one + other if link == "then" else other + one
        for (first, one), (second, other), link in product(
            clauses.items(), clauses.items(), ("then", "after")
        )
    }
    lines = {text: f"IN: {text} OUT: {' '.join(actions)}\n" for text, actions in commands.items()}
    train = [line for text, line in lines.items() if "dax" not in text] + [lines.pop("dax")] * 30
    (folder / "train.txt").write_text("".join(train))
    (folder / "test.txt").write_text("".join(line for t, line in lines.items() if "dax" in t))
    return {"data.train": str(folder / "train.txt"), "data.test": str(folder / "test.txt")}


def plan_for(samples, overrides=(), seed=0):
    return Planner(settings_from({**QUICK, **dict(overrides)}), samples).plan(seed)


@contextmanager
def refused(*words):
    """The block must raise recombo's own error, with each of the words in its message."""
    with pytest.raises(RecomboError) as caught:
        yield
    for word in words:
        assert word in str(caught.value)


def environment(scripts=SCRIPTS):
    return {**os.environ, "PATH": f"{scripts}:{os.environ['PATH']}", "DVC_NO_ANALYTICS": "1"}


def command(*arguments, cwd, status=0, scripts=SCRIPTS):
    """Runs a command as a user of an active environment would, and returns all that it printed."""
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=environment(scripts),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout
    assert "Traceback" not in done.stdout
    return done.stdout


def follow_guide(name, folder, scripts=SCRIPTS):
    """Runs the code of a page of docs/ in `folder`, and returns all that it printed."""
    arguments = (CHECKOUT / "tests/follow_guide.py", CHECKOUT / "docs" / name)
    return command(scripts / "python", *arguments, cwd=folder, scripts=scripts)


def install(requirement, folder):
    """recombo alone, into a new environment that borrows its dependencies from this Python."""
    command(sys.executable, "-m", "venv", "--without-pip", folder, cwd=CHECKOUT)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    command(folder / "bin/python", "-m", "pip", "install", *options, requirement, cwd=folder)
    return folder / "bin", packages / "recombo"


def set_options(overrides):
    return [word for key, value in overrides.items() for word in ("-S", f"{key}={value}")]
