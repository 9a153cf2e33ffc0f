"""How well `novelty` tells foreign inputs from rows of unseen combinations, in finished studies."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
from PIL import Image
from sklearn.metrics import roc_auc_score

import recombo
from recombo.data.kinds import KINDS
from recombo.data.study import Study
from suite import measure_studies, studies

_COUNT, _SIDE, _RATE = 40, 128, 16_000
_OTHER_LANGUAGES = [
    "Das Essen war kalt und der Kellner sehr unfreundlich.",
    "Wir haben lange gewartet, aber die Suppe war ausgezeichnet.",
    "La comida estaba deliciosa y el servicio fue rápido.",
    "No volveremos nunca, la carne llegó quemada.",
    "Le repas était excellent mais le service trop lent.",
    "Une jolie terrasse, et des desserts faits maison.",
    "Il cibo era ottimo, ma il cameriere era scortese.",
    "O peixe estava fresco e a conta foi justa.",
    "Het eten was lekker en de bediening vriendelijk.",
    "Ruoka oli hyvää mutta palvelu hidasta.",
    "Jedzenie było smaczne, ale czekaliśmy godzinę.",
    "Yemekler çok lezzetliydi ama garson ilgisizdi.",
    "Еда была вкусной, но обслуживание медленное.",
    "这家餐厅的菜很好吃，服务也很周到。",
    "料理はおいしかったが、店員の態度が悪かった。",
    "كان الطعام لذيذا والخدمة سريعة.",
]


def _recording(wave: np.ndarray) -> bytes:
    stream = io.BytesIO()
    soundfile.write(stream, wave, _RATE, format="WAV")
    return stream.getvalue()


def _made_up(study: Study, random: np.random.Generator) -> dict[str, Any]:
    unseen = study.splits.read(0, ["test_unseen"]).subsample(5 * _COUNT)
    spec, rows, many = unseen.schema.input, unseen.inputs, range(_COUNT)
    if spec.kind == "image":
        colors, shape = random.integers(0, 256, (_COUNT, 3)).tolist(), (_SIDE, _SIDE, 3)
        return {
            "blank": [Image.new("RGB", shape[:2], tuple(color)) for color in colors],
            "noise": [Image.fromarray(random.integers(0, 256, shape, np.uint8)) for _ in many],
        }
    if spec.kind == "audio":
        turns = 2 * np.pi * np.arange(_RATE) / _RATE
        pitches = np.geomspace(100, 3500, _COUNT)
        return {
            "sine tone": [_recording(0.3 * np.sin(pitch * turns)) for pitch in pitches],
            "noise": [_recording(0.1 * random.normal(size=_RATE)) for _ in many],
        }
    if spec.kind == "document":
        letters = list("abcdefghijklmnopqrstuvwxyz     ")
        noise = ["".join(random.choice(letters, 80)) for _ in many]
        return {"another language": _OTHER_LANGUAGES, "noise": noise}
    if spec.kind != "table":
        return {}
    made = {
        "times 1,000": 1000 * rows,
        "columns shuffled": random.permuted(rows, axis=1),
        "noise": random.normal(np.nanmean(rows, 0), np.nanstd(rows, 0), rows.shape),
        "zeros": 0 * rows,
    }
    return {name: KINDS["table"].to_user_format(values, spec) for name, values in made.items()}


def _of_other_sets(study: Study, random: np.random.Generator) -> list[Path]:
    suffixes = KINDS[study.splits.schema().input.kind].suffixes
    paths = {other.settings.data.path for _, other in studies()} - {study.settings.data.path}
    folders = sorted(map(Path, paths))
    files = [
        f for folder in folders for f in sorted(folder.rglob("*")) if f.suffix.lower() in suffixes
    ]
    return [files[at] for at in random.permutation(len(files))[: 2 * _COUNT]]


def separation(study: Study) -> dict[str, float]:
    model, random = recombo.load(study.outputs / "model"), np.random.default_rng(0)
    ordinary = model.predict(study.splits.path(0, "test_unseen")).novelty
    foreign, areas = list(_made_up(study, random).values()), []
    if others := _of_other_sets(study, random):
        foreign.append(others)
    for inputs in foreign:
        both = pd.concat([ordinary, model.predict(inputs).novelty])
        areas.append(roc_auc_score(np.arange(len(both)) >= len(ordinary), both))
    return {
        "novelty: AUROC against foreign inputs": 100 * np.mean(areas),
        "novelty: unseen rows above 0.5": 100 * (ordinary > 0.5).mean(),
    }


if __name__ == "__main__":
    # Every batch of foreign inputs draws a warning of drift.
    with warnings.catch_warnings(action="ignore"):
        measure_studies(separation)
