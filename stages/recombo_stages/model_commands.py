"""The commands that use a stored model."""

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


COMMANDS = [predict, adapt]
