"""How much the calibration depends on the number of folds, on 270 of the tutorial's recordings."""

import shutil
import warnings

import recombo
from recombo.report.verdict import percent
from suite import DATA, FOLDER, print_table

HOLES = ("8_theo", "9_theo", "8_lucas", "9_lucas", "0_george", "1_george")
SETTINGS = {
    "data.pattern": "{digit}_{speaker}_{take}.wav",
    "data.factors": "digit,speaker",
    "repeats": 3,
    "tune.trials": 0,
    "train.steps": 60,
}


def main() -> None:
    folder = FOLDER.parent / "few-folds"
    recordings = folder / "recordings"
    recordings.mkdir(parents=True, exist_ok=True)
    for path in (DATA / "fsdd/recordings").glob("*_[0-4].wav"):
        if not path.name.startswith(HOLES):
            shutil.copyfile(path, recordings / path.name)
    rows = []
    for folds in (3, 4, 8):
        settings = {**SETTINGS, "data.path": str(recordings), "methods.folds": folds}
        with warnings.catch_warnings(action="ignore"):
            metrics = recombo.run(folder / "study", settings)
        row = [str(folds)]
        for scores in (metrics["mixed_effects"], metrics["model"]):
            row.append(f"{percent(scores['unseen'])} / {percent(scores['seen'])}")
            row.append(", ".join(map(percent, scores["unseen_by_repeat"].values())))
        rows.append(row)
    print_table(["folds", "`mixed_effects`", "each seed", "`model`", "each seed"], rows)


if __name__ == "__main__":
    main()
