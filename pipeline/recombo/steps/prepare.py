"""The steps that fit nothing: generate makes the splits, and embed the pretrained features."""

import hashlib
import pickle
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recombo.core.files import PACKAGE, code_hash, content_hash, read_json, replacing, write_json
from recombo.core.plugins import is_import_path
from recombo.core.progress import Progress, Record
from recombo.data.generation import GeneratedSplits
from recombo.data.pretrained.store import DESCRIPTION_FILE, write_features
from recombo.data.pretrained.weights import EncoderSpec
from recombo.data.schema import SPLITS, InputSpec, Originals
from recombo.data.study import Study

if TYPE_CHECKING:
    from recombo.training.backend import Backend

# All the code that lies between a file's bytes and its features.
_CODE = (
    "core/precision.py",
    "data/readers",
    "data/kinds",
    "data/pretrained",
    "training/embedding.py",
)


def generate(study: Study, backend: "Backend", progress: Progress) -> Record:
    """The audited splits of every repeat."""

    def in_parallel(functions: dict[str, Any]) -> dict[str, Any]:
        from recombo.training.backend import side_by_side

        return side_by_side(backend, functions)

    def repeats() -> Iterator[GeneratedSplits]:
        for repeat, generated in enumerate(study.generate(in_parallel)):
            yield generated
            progress(repeat + 1, study.settings.repeats)

    study.splits.write_all(repeats())
    # This is all that `embed` needs of this stage, and a new split leaves it unchanged.
    # Any prompt changes the default encoder, and another prompt must not compute it all again.
    schema = study.splits.schema()
    study.save("inputs.json", asdict(schema.input) | {"has_prompt": bool(schema.prompt)})
    facts = study.splits.facts()[0]
    shown = ", ".join(f"{name} {facts['rows'][name]}" for name in SPLITS if name in facts["rows"])
    return Record(
        summary=f"audit passed; rows: {shown}",
        notes=facts["notes"],
        metrics={f"rows.{split}": count for split, count in facts["rows"].items()},
    )


def embed(study: Study, backend: "Backend", progress: Progress) -> Record:
    """A frozen pretrained encoder's features of every row. Other inputs pass through."""
    # Late, so that `generate` depends on neither PyTorch nor the training code.
    from recombo.training.embedding import (
        compute_embeddings,
        configure_encoder,
        find_input_encoder,
        resolve_precision,
    )

    settings, target = study.settings, study.outputs / "embed"
    stored = study.load("inputs.json")
    inputs, has_prompt = InputSpec.from_json(stored), stored["has_prompt"]
    has_gpu = inputs.kind == "image" and bool(settings.data.path) and backend.trains_on_gpu()
    spec, notes = find_input_encoder(settings, inputs.kind, study.folder, has_gpu, has_prompt)
    if spec is None:
        with replacing(target) as folder:
            write_json(folder / DESCRIPTION_FILE, {"encoder": None, "layers": [], "notes": notes})
        return Record("no pretrained encoder", notes)
    dataset = study.dataset(inputs)
    originals = dataset.originals
    assert originals is not None
    ids = dataset.all_ids
    precision = resolve_precision(settings.embed.precision, backend)
    spec = configure_encoder(spec, inputs, originals, precision)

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
