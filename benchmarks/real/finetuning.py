"""Fine-tunes the top three layers of MiniLM on cebab's hold-outs, beside the frozen methods."""

import json
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import recombo
from recombo.methods import METHODS
from recombo.report.verdict import percent
from suite import FOLDER, SETS, data_settings, mean, print_table, triple

SETTINGS = {"embed.model": "sentence-transformers/all-MiniLM-L6-v2", "model.finetune": 3}
HOLD_OUTS = SETS["cebab"]["held_out"]
STUDIES = [FOLDER.with_name("finetuning") / f"cebab-{number}" for number in range(len(HOLD_OUTS))]
FROZEN = [*METHODS, "encoder_only", "joined_frozen"]
SHOWN = ("model", "finetuned", "finetuned_mixed_effects", "joined", "joined_frozen", "logistic")


def run_study(number: int) -> dict:
    path = STUDIES[number] / "outputs/metrics.json"
    if not path.exists():
        started = time.process_time()
        split = {"split.holdout": "list", "split.combinations": HOLD_OUTS[number]}
        with warnings.catch_warnings(action="ignore"):
            recombo.run(STUDIES[number], data_settings("cebab") | SETTINGS | split)
        print(f"cebab-{number}: {time.process_time() - started:.0f} s of one core", flush=True)
    return json.loads(path.read_text())


def main() -> None:
    with ProcessPoolExecutor(len(STUDIES), get_context("spawn")) as processes:
        runs = list(processes.map(run_study, range(len(STUDIES))))
    best_frozen = max(FROZEN, key=lambda method: mean(runs, method, "area"))
    print_table(
        ["method", "first", "second", "third", "mean"],
        (
            [f"`{method}`", *(triple([run], method) for run in runs), triple(runs, method)]
            for method in dict.fromkeys([*SHOWN, best_frozen])
        ),
    )
    lead = mean(runs, "model", "area") - mean(runs, best_frozen, "area")
    print(f"\nThe model's area is {percent(lead, '+')} points from that of {best_frozen}.")
    for folder, run in zip(STUDIES, runs, strict=True):
        (choice,) = json.loads((folder / "outputs/finetune/choices.json").read_text())
        shown = {key: value for key, value in choice.items() if key not in ("curve", "trials")}
        print(f"{folder.name}: selected {run['model']['chosen'][0]}; {shown}")


if __name__ == "__main__":
    main()
