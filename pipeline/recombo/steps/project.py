"""project: chooses the features that all methods share, and writes the splits in them."""

from itertools import chain
from typing import Any

from recombo.core.files import replacing, write_json
from recombo.core.record import Progress, Record
from recombo.core.results import write_result
from recombo.data.parquet import group_sizes, read_samples, write_parts
from recombo.data.pretrained.store import FeatureStore
from recombo.data.schema import FINAL_FIT
from recombo.data.store import SplitStore
from recombo.experiment.backend import Backend
from recombo.experiment.study import Study
from recombo.experiment.study_data import every_split, working_splits
from recombo.experiment.view_choice import choose_view, networks_read_features, projected, source_of


def project(study: Study, backend: Backend, progress: Progress) -> Record:
    settings, store = study.settings, FeatureStore(study.outputs / "embed")
    choices: list[dict[str, Any]] = []
    source = source_of(store)
    with replacing(study.outputs / "project") as folder:
        for repeat in study.repeats if study.target.names_levels else ():
            progress(repeat, settings.repeats)
            rows = study.splits.read(repeat, FINAL_FIT)
            projection, tried = choose_view(
                settings, rows, store.layers, source, study.seed(repeat)
            )
            write_result(folder / f"projection-{repeat}", projection.stored())
            choices.append({"view": str(projection.view), "tried": tried})
            if networks_read_features(settings, rows.schema.input, projection.view):
                for split in every_split(study):
                    path = study.splits.path(repeat, split)
                    groups = (read_samples(path, [n]) for n in range(len(group_sizes(path))))
                    parts = (projected(own, source, projection) for own in groups)
                    write_parts(SplitStore(folder).path(repeat, split), parts)
        write_json(folder / "choices.json", choices)
    if settings.cluster.storage:
        stores = ((working_splits(study, r), r) for r in study.repeats)
        current = (store.shards(r, every_split(study)).hashes for store, r in stores)
        (study.storage / "splits").keep_only({f"{digest}.parquet" for digest in chain(*current)})
    return Record(
        "; ".join(own["view"] for own in choices) or "nothing to project",
        params={f"repeat{r}.view": own["view"] for r, own in enumerate(choices)},
    )
