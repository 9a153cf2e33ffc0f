"""Detects the available CPU cores and GPUs, and checks the settings against them."""

import math
import os
import warnings
from dataclasses import dataclass

from recombo.core.errors import RecomboError
from recombo.core.settings import Settings

# More processes than this on one GPU only wait for each other.
_MAX_PROCESSES_PER_GPU = 4
# The estimated memory of a Ray actor that holds a pretrained encoder.
_ACTOR_BYTES = 1500 << 20


def cluster_address(settings: Settings) -> str | None:
    """Return the address of the Ray cluster to join, or None to start a local Ray.

    RAY_ADDRESS is used only if the address is `auto`, which is the default inside a Ray job.
    """
    in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    address = settings.cluster.address or ("auto" if in_job else None)
    return os.environ.get("RAY_ADDRESS", "auto") if address == "auto" else address


def find_cuda_problem() -> str:
    """Return why PyTorch cannot use the GPUs, or an empty string. Creates no CUDA context."""
    import torch

    if not torch.backends.cuda.is_built():
        return "this PyTorch is built without CUDA"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return str(caught[0].message).split(". ")[0] if caught else "CUDA finds no device"
        # A ROCm build lists only AMD's architectures, which are not checked.
        architectures = [
            name for name in torch.cuda.get_arch_list() if name.startswith(("sm_", "compute_"))
        ]
        for device in range(torch.cuda.device_count()):
            major, minor = torch.cuda.get_device_capability(device)
            if architectures and not any(_runs_on(name, major, minor) for name in architectures):
                return f"this PyTorch has no kernels for compute capability {major}.{minor}"
    return ""


def _runs_on(architecture: str, major: int, minor: int) -> bool:
    """Whether code built for an architecture, such as "sm_90a", runs on this compute capability."""
    kind, _, version = architecture.partition("_")
    built_for = divmod(int(version.rstrip("af")), 10)
    if version.endswith("a"):
        return built_for == (major, minor)
    # The driver compiles PTX ("compute_") for any later GPU. Machine code ("sm_"), and code for one
    # family ("f"), needs the same major version.
    is_portable = kind == "compute" and not version.endswith("f")
    return built_for <= (major, minor) and (is_portable or built_for[0] == major)


def _gpu_fraction(processes: int) -> float:
    """Return 1 / processes, rounded down so that Ray's exact sum of the fractions is at most 1."""
    return (100 // processes) / 100


@dataclass(frozen=True)
class Resources:
    """The number of CPU cores and usable GPUs of a machine or a cluster."""

    cpus: int
    gpus: int
    # Why GPUs that are present cannot be used, or empty.
    gpu_problem: str = ""
    # In bytes. It is known only once Ray runs.
    memory: int = 0

    @classmethod
    def detect(cls) -> "Resources":
        """Count the cores and GPUs that this process may use."""
        import joblib
        import torch

        # joblib honours CPU affinity and cgroup quotas. Slurm may enforce neither.
        cpus = joblib.cpu_count()
        slurm_cpus = os.getenv("SLURM_CPUS_PER_TASK") or os.getenv("SLURM_CPUS_ON_NODE")
        if slurm_cpus and slurm_cpus.isdigit():
            cpus = min(cpus, int(slurm_cpus))
        # device_count asks only the driver, which may be too old for this PyTorch.
        problem = find_cuda_problem() if torch.cuda.device_count() else ""
        return cls(cpus, 0 if problem else torch.cuda.device_count(), problem)

    @property
    def notes(self) -> list[str]:
        """Messages to show to the user."""
        return [f"No GPU is used: {self.gpu_problem}."] if self.gpu_problem else []

    def check(self, settings: Settings) -> None:
        """Raise RecomboError if the settings ask for more cores or GPUs than there are."""

        def check_request(key: str, requested: int | str, available: int, unit: str) -> None:
            if isinstance(requested, int) and requested > available:
                message = f"{key} asks for {requested} {unit}(s), and this machine has {available}."
                raise RecomboError(" ".join([message, "Lower it.", *self.notes]))

        check_request("infer.actors", settings.infer.actors, self.cpus, "CPU core")
        check_request("train.gpus", settings.train.gpus, self.gpus, "GPU")
        check_request("infer.gpus", settings.infer.gpus, self.gpus, "GPU")
        threads = settings.train.threads
        counts = {"train.workers": settings.train.workers, "tune.workers": settings.tune.workers}
        for key, workers in counts.items():
            cpu_key = f"{key} × train.threads {threads}" if threads > 1 else key
            check_request(cpu_key, workers * threads, self.cpus, "CPU core")
            if self.trains_on_gpus(settings):
                check_request(key, workers, self.gpus, "GPU")

    def share(self, setting: float | str, tasks: int) -> float:
        """Return the fraction of a GPU to request for each task.

        `auto` spreads the tasks that the cores can run over all GPUs. Ray would fill one first.
        """
        if not isinstance(setting, str):
            return setting
        tasks_per_gpu = math.ceil(min(tasks, self.cpus or tasks) / max(self.gpus, 1))
        return _gpu_fraction(min(tasks_per_gpu, _MAX_PROCESSES_PER_GPU))

    def trains_on_gpus(self, settings: Settings) -> bool:
        return bool(self.gpus if settings.train.gpus == "auto" else settings.train.gpus)

    def inference_pool_size(self, settings: Settings) -> tuple[int, float]:
        """Return the number of inference actors, and the fraction of a GPU that each one gets."""
        infer = settings.infer
        gpus = self.gpus if infer.gpus == "auto" else infer.gpus
        most = min(gpus or self.memory // _ACTOR_BYTES or 1, self.cpus or 1)
        actors = most if infer.actors == "auto" else infer.actors
        gpus_per_actor = _gpu_fraction(math.ceil(actors / gpus)) if gpus else 0.0
        return actors, gpus_per_actor
