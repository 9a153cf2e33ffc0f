"""Accuracy, time and memory of `Classifier` on large sparse grids. Each fit has a fresh process."""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

from sparse_grids import sparse_grid

# Each is the levels, the seen combinations, the training rows and the features.
STATES = ((115, 245), 1262, 12_620, 256)
TEN_TIMES_STATES = ((364, 775), 1262, 12_620, 256)
LARGEST = {
    "two_factors": ((413, 674), 5592, 30_000, 512),
    "six_factors": ((10,) * 6, 30_000, 30_000, 512),
    "most_levels": ((2000, 2000), 6000, 6000, 64),
}


def fit(method: str, shape: tuple) -> dict:
    """It uses the public API alone, so that an earlier release can run it too."""
    import resource

    import recombo

    training, *tests = sparse_grid(*shape, seed=0)
    classifier, started = recombo.Classifier(method, unseen_share=0.5), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        classifier.fit(training.features, training.labels)
    seconds = time.perf_counter() - started
    accuracy = [100 * classifier.score(rows.features, rows.labels) for rows in tests]
    gibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"seconds": seconds, "accuracy": accuracy, "memory": gibibytes}


def fit_in_new_process(method: str, shape: tuple, python: str = sys.executable) -> dict:
    command = [python, __file__, json.dumps([method, shape])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def describe(result: dict) -> str:
    unseen, seen = result["accuracy"]
    return f"{unseen:.1f} / {seen:.1f} in {result['seconds']:.0f} s and {result['memory']:.2f} GiB"


def main(_folder: Path) -> None:
    from common import record

    auto = fit_in_new_process("auto", STATES)
    record("grid_seconds", auto["seconds"], describe(auto))
    if script := os.environ.get("RECOMBO_BASELINE"):
        other = fit_in_new_process("auto", STATES, str(Path(script).absolute().with_name("python")))
        record("grid_time", auto["seconds"] / other["seconds"], f"against {describe(other)}")
    results = {name: fit_in_new_process(name, STATES) for name in ("slots", "additive")}
    record(
        "grid_slots_lead",
        results["slots"]["accuracy"][0] - results["additive"]["accuracy"][0],
        "; ".join(f"{name} {describe(result)}" for name, result in results.items()),
    )
    for name in ("plain", "logistic", "mixed_effects"):
        result = fit_in_new_process(name, STATES)
        record(f"grid_{name}", result["accuracy"][0], describe(result))
    larger = fit_in_new_process("auto", TEN_TIMES_STATES)
    record("grid_growth", larger["seconds"] / auto["seconds"], describe(larger))
    for name, shape in LARGEST.items():
        result = fit_in_new_process("auto", shape)
        record(f"grid_memory_{name}", result["memory"], describe(result))


if __name__ == "__main__":
    print(json.dumps(fit(*json.loads(sys.argv[1]))))
