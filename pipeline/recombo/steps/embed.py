"""embed: a frozen pretrained encoder's features of every row. Other inputs pass through."""

import hashlib
import pickle
from dataclasses import asdict
from pathlib import Path

from recombo.core.files import PACKAGE, code_hash, content_hash, read_json, replacing, write_json
from recombo.core.import_paths import is_import_path
from recombo.core.record import Progress, Record
from recombo.data.dataset import Originals
from recombo.data.loading.files import load_dataset
from recombo.data.pretrained.store import DESCRIPTION_FILE, write_features
from recombo.data.pretrained.weights import EncoderSpec
from recombo.execution.backend import Backend
from recombo.execution.embedding import (
    compute_embeddings,
    configure_encoder,
    find_study_encoder,
    resolve_precision,
)
from recombo.study import Study

# All the code that lies between a file's bytes and its features.
_CODE = (
    "core/precision.py",
    "data/readers",
    "data/kinds",
    "data/pretrained",
    "execution/embedding.py",
)


def embed(study: Study, backend: Backend, progress: Progress) -> Record:
    settings, target = study.settings, study.outputs / "embed"
    spec, notes = find_study_encoder(study, read_json(study.outputs / "inputs.json")["kind"])
    if spec is None:
        with replacing(target) as folder:
            write_json(folder / DESCRIPTION_FILE, {"encoder": None, "layers": [], "notes": notes})
        return Record("no pretrained encoder", notes)
    dataset = load_dataset(settings.data, None, study.data_root)
    originals = dataset.originals
    assert originals is not None
    ids = dataset.all_ids
    precision = resolve_precision(settings.embed.precision, backend)
    spec = configure_encoder(spec, dataset.samples.schema.input, originals, precision)

    # DVC runs this stage only when it is stale, but `recombo.run` always does.
    plugins = study.plugin_sources() if is_import_path(spec.name) else []
    key = features_key(spec, ids, originals, plugins)
    if (
        not (target / DESCRIPTION_FILE).exists()
        or read_json(target / DESCRIPTION_FILE).get("key") != key
    ):
        with replacing(target) as folder:
            chunks = compute_embeddings(spec, originals, backend)
            layers = write_features(folder, ids, chunks, progress)
            description = {"encoder": asdict(spec), "layers": layers, "notes": [], "key": key}
            write_json(folder / DESCRIPTION_FILE, description)
    return Record(
        f"{len(ids):,} rows through {spec}",
        params={"encoder": spec.name, "revision": spec.revision},
    )


def features_key(
    spec: EncoderSpec, ids: list[str], originals: Originals, plugins: list[Path]
) -> str:
    """A hash of everything that the features depend on."""
    digest = hashlib.sha256()
    for row in range(len(originals)):
        digest.update(pickle.dumps(originals[row]))
    code = code_hash([*(PACKAGE / name for name in _CODE), *plugins])
    return content_hash(asdict(spec), ids, digest.hexdigest(), code)
