"""What a machine or a cluster offers, and what the settings ask of it."""

import os
from dataclasses import dataclass

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings


def cluster_address(settings: Settings) -> str | None:
    """None for a private Ray. RAY_ADDRESS counts only for `auto`, which a Ray job implies."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    address = settings.cluster.address or ("auto" if in_job else None)
    return os.environ.get("RAY_ADDRESS", "auto") if address == "auto" else address


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: int

    @classmethod
    def detect(cls) -> "Resources":
        import joblib
        import torch

        # joblib honours CPU affinity and cgroup quotas. Slurm may enforce neither.
        granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
        cpus = min(joblib.cpu_count(), int(granted)) if granted.isdigit() else joblib.cpu_count()
        return cls(cpus, torch.cuda.device_count())

    def check(self, settings: Settings) -> None:
        train, infer = settings.train, settings.infer
        threads = f" × train.threads {train.threads}" * (train.threads > 1)
        requests = [
            ("infer.actors", infer.actors, self.cpus, "CPU core"),
            ("train.gpus", train.gpus, self.gpus, "GPU"),
            ("infer.gpus", infer.gpus, self.gpus, "GPU"),
        ]
        for key, workers in (
            ("train.workers", train.workers),
            ("tune.workers", settings.tune.workers),
        ):
            requests.append((key + threads, workers * train.threads, self.cpus, "CPU core"))
            requests.append((key, workers * self.trains_on_gpus(settings), self.gpus, "GPU"))
        for key, wanted, present, unit in requests:
            if isinstance(wanted, int) and wanted > present:
                raise RecomboError(
                    f"{key} asks for {wanted} {unit}(s), and this machine has {present}. Lower it."
                )

    def trains_on_gpus(self, settings: Settings) -> bool:
        return bool(self.gpus if settings.train.gpus == "auto" else settings.train.gpus)

    def search_pool(self, settings: Settings) -> tuple[int, float]:
        """The number of search actors, and each one's share of a GPU."""
        infer = settings.infer
        gpus = self.gpus if infer.gpus == "auto" else infer.gpus
        actors = min(gpus or 4, self.cpus or 1) if infer.actors == "auto" else infer.actors
        # Rounded down, because Ray adds shares exactly.
        return actors, (100 // -(-actors // gpus)) / 100 if gpus else 0.0
