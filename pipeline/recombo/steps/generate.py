"""generate: the audited splits of every repeat, as Parquet."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from recombo.core.files import remove, write_json
from recombo.core.record import Progress, Record
from recombo.data.generation import generate_repeats
from recombo.data.schema import SPLITS
from recombo.data.shards import SplitStore
from recombo.study import Study


def generate(study: Study, progress: Progress) -> Record:
    folder = study.splits.folder
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob(".partial-*"):
        remove(leftover)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as partial:
        store = SplitStore(Path(partial))
        facts = []
        for repeat, generated in enumerate(generate_repeats(study.settings, study.data_root)):
            facts.append({**generated.facts, "hashes": store.write(repeat, generated.splits)})
            progress(repeat + 1, study.settings.repeats)
        write_json(store.audit_path, {"repeats": facts})
        # The audit is removed first and replaced last, so that it never describes other files.
        remove(study.splits.audit_path)
        for name in ("splits", "repeats", store.audit_path.name):
            remove(folder / name)
            (store.folder / name).rename(folder / name)
    # This is all that `embed` needs of this stage, and a new split leaves it unchanged.
    write_json(study.outputs / "inputs.json", asdict(study.splits.schema().input))
    rows = facts[0]["rows"]
    shown = [split for split in SPLITS if split in rows]
    return Record(
        summary="audit passed; rows: " + ", ".join(f"{split} {rows[split]}" for split in shown),
        notes=facts[0]["notes"],
        metrics={f"rows.{split}": count for split, count in rows.items()},
    )
