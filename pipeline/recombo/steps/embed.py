"""embed: a frozen pretrained encoder's features of every row. Other inputs pass through."""

import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from recombo.core.files import PACKAGE, code_hash, content_hash, read_json, replacing, write_json
from recombo.core.record import Progress, Record
from recombo.data.pretrained.store import DESCRIPTION, write_features
from recombo.data.readers.load import load_dataset
from recombo.experiment.backend import Backend
from recombo.experiment.embedding import embedded, encoder_of, fitted_to
from recombo.experiment.study import Study

# All that lies between a file's bytes and its features.
_CODE = [
    PACKAGE / name
    for name in ("data/readers", "data/kinds", "data/pretrained", "experiment/embedding.py")
]


def embed(study: Study, backend: Backend, progress: Progress) -> Record:
    settings, place = study.settings, study.outputs / "embed"
    kind = read_json(study.outputs / "inputs.json")["kind"]
    spec, notes = encoder_of(study, kind)
    if spec is None:
        with replacing(place) as folder:
            write_json(folder / DESCRIPTION, {"encoder": None, "layers": [], "notes": notes})
        return Record("no pretrained encoder", notes)
    dataset = load_dataset(settings.data, None, study.folder)
    originals, partly = dataset.originals, dataset.partly_labelled
    assert originals is not None
    ids = [*dataset.samples.ids, *(partly.ids if partly else ())]
    spec = fitted_to(spec, dataset.samples.schema.input, originals, settings.embed.precision)
    digest = hashlib.sha256()
    for row in range(len(originals)):
        digest.update(pickle.dumps(originals[row]))
    key = content_hash(asdict(spec), ids, digest.hexdigest(), code_hash(_CODE))

    def chunks() -> Iterator[dict[str, Any]]:
        done = 0
        for chunk in embedded(spec, originals, backend):
            progress(done := done + len(next(iter(chunk.values()))), len(ids))
            yield chunk

    # DVC would not have called, but `recombo.run` does.
    if not (place / DESCRIPTION).exists() or read_json(place / DESCRIPTION).get("key") != key:
        with replacing(place) as folder:
            layers = write_features(folder, ids, chunks())
            described = {"encoder": asdict(spec), "layers": layers, "notes": [], "key": key}
            write_json(folder / DESCRIPTION, described)
    return Record(
        f"{len(ids):,} rows through {spec}",
        params={"encoder": spec.name, "revision": spec.revision},
    )
