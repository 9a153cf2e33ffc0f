"""The commands that use a stored model."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from recombo import RecomboError

if TYPE_CHECKING:
    from recombo.model.predictor import Predictor

Model = Annotated[Path, Argument(help="A model folder, such as outputs/model.")]
Inputs = Annotated[Path, Argument(metavar="INPUT", help="A file or folder of new inputs.")]
Known = Annotated[
    list[str] | None,
    Option(metavar="FACTOR", help="A factor whose levels are a column of INPUT. May be repeated."),
]
Possible = Annotated[
    Path | None, Option(metavar="FILE", help="A table of the combinations that can occur.")
]
_MAX_HOLES_SHOWN = 20
_IMAGINED_ROWS = 100


def predict(
    model: Model,
    inputs: Inputs,
    output: Annotated[
        Path, Option("-o", "--output", help="A .csv, .tsv, .jsonl or .parquet file.")
    ],
    known: Known = None,
    unseen_share: Annotated[
        str | None,
        Option(
            metavar="SHARE",
            help="The share of rows that are of unseen combinations, from 0 to 1, or auto.",
        ),
    ] = None,
    coverage: Annotated[
        float | None,
        Option(help="The coverage of prediction sets or intervals, such as 0.9."),
    ] = None,
    possible: Possible = None,
) -> None:
    """Apply a trained model to new inputs."""
    import recombo
    from recombo.data.writers import check_destination, write_predictions

    check_destination(output, inputs)
    if possible:
        check_destination(output, possible)
    with _printed_warnings():
        if known or unseen_share or possible:
            predictions = _load_predictor(model, "--known, --unseen-share and --possible").predict(
                inputs,
                known=known,
                unseen_share=_parse_share(unseen_share),
                coverage=coverage,
                possible=possible,
            )
        else:
            predictions = recombo.load(model).predict(inputs, coverage=coverage)
    write_predictions(predictions, output)
    print(f"Wrote {len(predictions)} prediction(s) to {output}.")


def adapt(
    model: Model,
    inputs: Inputs,
    output: Annotated[Path, Option("-o", "--output", help="The folder of the new model.")],
    known: Known = None,
    session: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column of INPUT that names each row's new session."),
    ] = None,
) -> None:
    """Adapt a model to unlabelled inputs, and save it as a new one.

    It learns the unseen combinations that occur among them, or a new recording session.
    """
    source = model.resolve()
    destination = output.resolve()
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise RecomboError(f"{output} overlaps the model, which stays as it is. Choose another -o.")
    with _printed_warnings():
        adapted = _load_predictor(model, "adapt").adapt(inputs, known=known, sessions=session)
    adapted.save(output)
    summary = adapted.adaptations[-1]
    print(
        f"Read {summary['rows']:,} row(s), of which {summary['foreign_rows']:,} are unlike "
        "anything in training."
    )
    holes = summary["holes"]
    for hole in holes[:_MAX_HOLES_SHOWN]:
        levels = ", ".join(f"{factor}={level}" for factor, level in hole["levels"].items())
        print(f"  about {hole['rows']:,} of {levels}")
    if len(holes) > _MAX_HOLES_SHOWN:
        print(f"  and {len(holes) - _MAX_HOLES_SHOWN} more; model.json lists them all")
    print(f"{summary['outcome']} Wrote {output}.")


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
    rows: Annotated[
        int | None, Option("-n", "--rows", help="How many rows to draw. [default: 100]")
    ] = None,
    seed: Annotated[int, Option(help="The random seed.")] = 0,
    like: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Change these rows to the levels, instead of drawing new ones."
        ),
    ] = None,
) -> None:
    """Generate synthetic rows of any combination, seen or not."""
    import pandas as pd

    from recombo.data.writers import check_not_source, write_imagined

    if like and rows is not None:
        raise RecomboError("With --like, each row gives one changed row. Leave out -n.")
    combination = _parse_levels(levels)
    loaded = _load_predictor(model, "imagine")
    with _printed_warnings():
        if like:
            check_not_source(output, like)
            samples, labels = loaded.imagine_like(combination, like, seed)
        else:
            samples = loaded.imagine(combination, _IMAGINED_ROWS if rows is None else rows, seed)
            labels = pd.DataFrame(loaded.level_names(combination), range(len(samples)))
    write_imagined(samples, labels, output, loaded.stored.schema.input)
    print(
        f"Wrote {len(samples)} imagined row(s) to {output}. They are synthetic, and come from one "
        "estimate, so a statistical test on them means nothing."
    )


def suggest(
    model: Model,
    count: Annotated[int, Option("-n", "--rows", help="How many combinations to propose.")] = 10,
    maximize: Annotated[
        str | None, Option(metavar="OUTCOME", help="The outcome to make high.")
    ] = None,
    minimize: Annotated[
        str | None, Option(metavar="OUTCOME", help="The outcome to make low.")
    ] = None,
    explore: Annotated[
        float, Option(help="The weight of uncertainty and variety. 0 gives the best predictions.")
    ] = 1.0,
    possible: Possible = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="A .csv, .tsv, .jsonl or .parquet file.")
    ] = None,
) -> None:
    """Propose the next combinations to measure."""
    import recombo
    from recombo.data.writers import check_destination, write_predictions
    from recombo.model.outcome_predictor import OutcomePredictor

    if output:
        check_destination(output, possible or model)
    loaded = recombo.load(model)
    if not isinstance(loaded, OutcomePredictor):
        raise RecomboError(
            f"{model} predicts no outcome, so it has nothing to optimise. Make a study with "
            "--outcome. This model's study ranks what to collect in outputs/holes.csv."
        )
    with _printed_warnings():
        suggestions = loaded.suggest(
            count, maximize=maximize, minimize=minimize, explore=explore, possible=possible
        )
    if output:
        write_predictions(suggestions, output)
        print(f"Wrote {len(suggestions)} suggestion(s) to {output}.")
    elif len(suggestions):
        print(suggestions.to_string(index=False, float_format="{:.4g}".format))


def _load_predictor(folder: Path, purpose: str) -> "Predictor":
    """Load a model that predicts from inputs. `purpose` names what needs one."""
    import recombo
    from recombo.model.predictor import Predictor

    model = recombo.load(folder)
    if not isinstance(model, Predictor):
        raise RecomboError(
            f"{folder} predicts outcomes, so {purpose} cannot be used with it. "
            "Use `recombo predict` on a table of combinations, or `recombo suggest`."
        )
    return model


@contextmanager
def _printed_warnings() -> Iterator[None]:
    """Print the block's warnings as plain sentences, without Python's file and line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(warning.message, file=sys.stderr)


def _parse_share(text: str | None) -> float | str | None:
    """A number, or else the text as it is, which `predict` accepts or explains."""
    try:
        return None if text is None else float(text)
    except ValueError:
        return text


def _parse_levels(arguments: list[str]) -> dict[str, str]:
    """Parse FACTOR=LEVEL arguments into {factor: level}."""
    levels = {}
    for argument in arguments:
        factor, separator, level = argument.partition("=")
        if not separator:
            raise RecomboError(
                f"{argument!r} should read FACTOR=LEVEL. Quote one that has a space."
            )
        if factor in levels:
            raise RecomboError(f"{factor} is named twice. Give it one level.")
        levels[factor] = level
    return levels


COMMANDS: list[Callable[..., None]] = [predict, adapt, imagine, suggest]
