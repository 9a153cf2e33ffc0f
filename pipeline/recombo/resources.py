"""What this machine offers, and what the settings ask of it."""

from dataclasses import dataclass

from recombo.config.settings import Settings
from recombo.errors import RecomboError


def asks_for_more_than_a_core(settings: Settings) -> bool:
    """If not, any machine will do, and nothing need wait seconds for PyTorch to count GPUs."""
    train, infer = settings.train, settings.infer
    return (
        train.workers * train.threads > 1
        or infer.actors not in ("auto", 1)
        or not {train.gpus, infer.gpus} <= {"auto", 0}
    )


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: int

    @classmethod
    def detect(cls) -> "Resources":
        import joblib
        import torch

        # joblib honours CPU affinity and cgroup quotas; os.cpu_count does not.
        return cls(joblib.cpu_count(), torch.cuda.device_count())

    def check(self, settings: Settings) -> None:
        train, infer = settings.train, settings.infer
        threads = f" × train.threads {train.threads}" * (train.threads > 1)
        requests = (
            (f"train.workers{threads}", train.workers * train.threads, self.cpus, "CPU core"),
            ("infer.actors", infer.actors, self.cpus, "CPU core"),
            ("train.gpus", train.gpus, self.gpus, "GPU"),
            ("infer.gpus", infer.gpus, self.gpus, "GPU"),
            ("train.workers", train.workers * self.trains_on_gpus(settings), self.gpus, "GPU"),
        )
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
        actors = min(gpus or 4, self.cpus) if infer.actors == "auto" else infer.actors
        # Rounded down, because Ray adds shares exactly.
        return actors, (100 // -(-actors // gpus)) / 100 if gpus else 0.0
