"""The commands that use a stored model."""

import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from recombo import RecomboError

Model = Annotated[Path, Argument(help="A model folder, such as outputs/model.")]
Inputs = Annotated[Path, Argument(metavar="INPUT", help="A file or folder of new inputs.")]
_HOLES_SHOWN = 20


def predict(
    model: Model,
    inputs: Inputs,
    output: Annotated[
        Path, Option("-o", "--output", help="A .csv, .tsv, .jsonl or .parquet file.")
    ],
) -> None:
    """Predict the factors, image or sequence of new, unlabelled inputs."""
    import recombo
    from recombo.serving.export import check_destination, write_predictions

    check_destination(output, inputs)
    predictions = recombo.load(model).predict(inputs)
    write_predictions(predictions, output)
    print(f"Wrote {len(predictions)} prediction(s) to {output}.")


def adapt(
    model: Model,
    inputs: Inputs,
    output: Annotated[Path, Option("-o", "--output", help="The folder of the new model.")],
) -> None:
    """Learn the missing combinations from a batch of unlabelled inputs, into a new model."""
    import recombo

    if output.resolve().is_relative_to(model.resolve()) or model.resolve().is_relative_to(
        output.resolve()
    ):
        raise RecomboError(f"{output} overlaps the model, which stays as it is. Choose another -o.")
    adapted = recombo.load(model).adapt(inputs)
    adapted.save(output)
    found = adapted.adaptations[-1]
    print(
        f"Read {found['rows']:,} row(s), of which {found['foreign_rows']:,} resemble nothing known."
    )
    for hole in found["holes"][:_HOLES_SHOWN]:
        levels = ", ".join(f"{factor}={level}" for factor, level in hole["levels"].items())
        print(f"  about {hole['rows']:,} of {levels}")
    if (more := len(found["holes"]) - _HOLES_SHOWN) > 0:
        print(f"  and {more} more; model.json lists them all")
    print(f"{found['outcome']} Wrote {output}.")


def imagine(
    model: Model,
    levels: Annotated[
        list[str], Argument(metavar="FACTOR=LEVEL...", help="A level for each factor.")
    ],
    output: Annotated[
        Path,
        Option(
            "-o",
            "--output",
            help="A table, .h5ad, .npy or .npz; or .png for pictures and spectrograms.",
        ),
    ],
    rows: Annotated[int, Option("-n", "--rows", help="How many rows to draw.")] = 100,
    seed: Annotated[int, Option(help="Another seed draws other rows.")] = 0,
) -> None:
    """Draw rows of any combination, whether the data had it or not."""
    import recombo
    from recombo.serving.export import write_imagined

    given = _pairs(levels)
    loaded = recombo.load(model)
    with warnings.catch_warnings(record=True) as caveats:
        warnings.simplefilter("always", UserWarning)
        drawn = loaded.imagine(given, rows, seed)
    write_imagined(drawn, loaded.level_names(given), output)
    for caveat in caveats:
        print(caveat.message, file=sys.stderr)
    print(f"Wrote {rows} imagined row(s) to {output}.")


def _pairs(words: list[str]) -> dict[str, str]:
    found = {}
    for word in words:
        factor, sign, level = word.partition("=")
        if not sign:
            raise RecomboError(f"{word!r} should read FACTOR=LEVEL. Quote one that has a space.")
        if factor in found:
            raise RecomboError(f"{factor} is named twice. Give it one level.")
        found[factor] = level
    return found


COMMANDS: list[Callable[..., None]] = [predict, adapt, imagine]
