"""DVC runs one stage at a time. This gives the cores that a stage leaves idle to a later one."""

import traceback
from functools import partial
from pathlib import Path

from recombo.cluster.runtime import Cluster
from recombo.core.files import remove
from recombo.core.record import Progress, status
from recombo.experiment.study import Study


def work_ahead(stage: str, study: Study, cluster: Cluster) -> None:
    cluster.idle_work = partial(_fit_baselines, study, cluster) if stage == "train" else None


class _Draft(Study):
    """Its outputs are thrown away. What lasts is the journal, where the stage finds its results."""

    @property
    def outputs(self) -> Path:
        return self.scratch / "draft"


def _fit_baselines(study: Study, cluster: Cluster, progress: Progress) -> None:
    from recombo_stages import baselines

    draft, cluster.idle_work = _Draft(study.folder, study.settings), None
    try:
        remove(draft.outputs)
        draft.outputs.mkdir()
        for output in study.outputs.iterdir():
            if output.name != "baselines":
                (draft.outputs / output.name).symlink_to(output.absolute())
        with status("fitting the baselines meanwhile"):
            baselines.run(draft, cluster, progress)
    except Exception:
        # The stage that is at fault meets this again, and reports it.
        traceback.print_exc()
    finally:
        remove(draft.outputs)
