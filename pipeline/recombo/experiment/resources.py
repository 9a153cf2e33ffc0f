"""What a machine or a cluster offers, and what the settings ask of it."""

import os
import warnings
from dataclasses import dataclass

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings

# More processes than this on one GPU only wait for each other.
_PROCESSES_A_GPU = 4


def cluster_address(settings: Settings) -> str | None:
    """None for a private Ray. RAY_ADDRESS counts only for `auto`, which a Ray job implies."""
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    address = settings.cluster.address or ("auto" if in_job else None)
    return os.environ.get("RAY_ADDRESS", "auto") if address == "auto" else address


def cuda_fault() -> str:
    """Why PyTorch cannot compute on this machine's GPUs, or nothing. It opens no CUDA context."""
    import torch

    if not torch.backends.cuda.is_built():
        return "this PyTorch is built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return str(caught[0].message).split(". ")[0] if caught else "CUDA finds no device"
        built = [name[3:].rstrip("af") for name in torch.cuda.get_arch_list() if "sm_" in name]
        for number in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(number)
            if 10 * major + minor < min(map(int, built), default=0):
                return f"this PyTorch has no kernels for compute capability {major}.{minor}"
    return ""


def gpu_share(setting: float | str, pieces: int, gpus: int) -> float:
    """`auto` spreads pieces of work over all the GPUs: Ray would fill one before the next."""
    if not isinstance(setting, str):
        return setting
    return _one_in(min(-(-pieces // max(gpus, 1)), _PROCESSES_A_GPU))


def _one_in(sharers: int) -> float:
    """Rounded down, because Ray adds shares exactly."""
    return (100 // sharers) / 100


@dataclass(frozen=True)
class Resources:
    cpus: int
    gpus: int
    # Why there are GPUs that do not count.
    gpu_fault: str = ""

    @classmethod
    def detect(cls) -> "Resources":
        import joblib
        import torch

        # joblib honours CPU affinity and cgroup quotas. Slurm may enforce neither.
        granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
        cpus = min(joblib.cpu_count(), int(granted)) if granted.isdigit() else joblib.cpu_count()
        # The count asks only the driver, which may be too old for this PyTorch.
        fault = cuda_fault() if torch.cuda.device_count() else ""
        return cls(cpus, 0 if fault else torch.cuda.device_count(), fault)

    @property
    def notes(self) -> list[str]:
        return [f"No GPU is used: {self.gpu_fault}."] if self.gpu_fault else []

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
                refusal = f"{key} asks for {wanted} {unit}(s), and this machine has {present}."
                raise RecomboError(" ".join([refusal, "Lower it.", *self.notes]))

    def trains_on_gpus(self, settings: Settings) -> bool:
        return bool(self.gpus if settings.train.gpus == "auto" else settings.train.gpus)

    def search_pool(self, settings: Settings) -> tuple[int, float]:
        """The number of search actors, and each one's share of a GPU."""
        infer = settings.infer
        gpus = self.gpus if infer.gpus == "auto" else infer.gpus
        actors = min(gpus or 4, self.cpus or 1) if infer.actors == "auto" else infer.actors
        return actors, _one_in(-(-actors // gpus)) if gpus else 0.0
