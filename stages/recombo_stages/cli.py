"""The `recombo` command. Slow imports are inside the commands, to keep --help fast."""

import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from recombo import RecomboError, __version__
from recombo.core.errors import error_message, refuse_password
from recombo.steps import STAGES
from recombo_stages.console import plain_console
from recombo_stages.model_commands import COMMANDS

if TYPE_CHECKING:
    from recombo.data.study import Study

app = typer.Typer(
    help="Train and use models for the combinations of factors that your data lacks.",
    epilog="Start with `recombo init study --data FILE --factors A,B`. Then run `recombo check` "
    "and `recombo run` in that folder.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Assignments = Annotated[
    list[str] | None,
    Option("-S", "--set", metavar="KEY=VALUE", help="Change a key of params.yaml."),
]


class _Command(TyperCommand):
    """Refuses a repeated option that takes one value, where Click would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise RecomboError(f"{option.opts[-1]} takes one value, and is given {count}.")
        return super().parse_args(ctx, args)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"recombo {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(cls=_Command)
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="The new study's folder.")],
    task: Annotated[
        str | None,
        Option(
            help="A built-in task, in place of your own data: overlapping-digits, colored-digits, "
            "compound-words, colored-shapes, scan-jump, scan-turn-left, scan-around-right, "
            "scan-length or scan-simple."
        ),
    ] = None,
    source: Annotated[
        str | None, Option(help="For digit tasks: mnist, or a folder of IDX files.")
    ] = None,
    data: Annotated[
        str | None, Option(help="A table, an array or .h5ad file, or a folder of images or audio.")
    ] = None,
    factors: Annotated[
        list[str] | None, Option(help="The label columns to predict, such as drug,cell_line.")
    ] = None,
    known: Annotated[
        list[str] | None,
        Option(help="Label columns that are given for new rows, such as subject."),
    ] = None,
    nuisance: Annotated[
        list[str] | None, Option(help="Label columns to model but not predict, such as batch,site.")
    ] = None,
    outcome: Annotated[
        list[str] | None,
        Option(help="Numeric columns to predict from the factors, such as yield,purity."),
    ] = None,
    bounds: Annotated[
        list[str] | None, Option(help="An outcome's limits: yield=0,100, or rate=0,inf.")
    ] = None,
    descriptors: Annotated[
        list[str] | None,
        Option(help="Features of a factor's levels: FACTOR=FILE, or a folder of FACTOR.csv."),
    ] = None,
    unordered: Annotated[
        list[str] | None, Option(help="Factors whose order does not matter, such as drug_a,drug_b.")
    ] = None,
    ordered: Annotated[
        list[str] | None,
        Option(help="Factors whose levels are numbers with an order, such as dose."),
    ] = None,
    possible: Annotated[
        str | None, Option(help="A table of the combinations that can occur.")
    ] = None,
    bins: Annotated[
        list[str] | None,
        Option(help="Bin a numeric factor: dose=4 for 4 bins, or dose=1,10 for edges."),
    ] = None,
    pattern: Annotated[
        str | None, Option(help="Read the labels from file names: '{digit}_{speaker}_{take}.wav'.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="A table of labels for a folder or an array.")
    ] = None,
    features: Annotated[
        list[str] | None, Option(help="The feature columns, with wildcards, such as '*_N,age'.")
    ] = None,
    text: Annotated[str | None, Option(help="A column of free text to use as the input.")] = None,
    group: Annotated[
        str | None, Option(help="COLUMN[:REGEX] whose groups each stay in one split, or none.")
    ] = None,
    session: Annotated[
        str | None, Option(help="The column of each row's recording session: its day or batch.")
    ] = None,
    decimal: Annotated[
        str | None, Option(help="The decimal mark, '.' or ',', if it cannot be detected.")
    ] = None,
    encoding: Annotated[
        str | None,
        Option(help="The encoding of text files that are not UTF-8, such as gbk or cp1250."),
    ] = None,
    train: Annotated[
        str | None, Option(help="Sequence pairs to train on: `IN: … OUT: …` lines or TSV.")
    ] = None,
    test: Annotated[str | None, Option(help="The sequence pairs to test on.")] = None,
    tuned: Annotated[
        Path | None,
        Option("--from", metavar="STUDY", help="Start from a study's settings, as it tuned them."),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Create a study: a folder with the settings for one data set."""
    from recombo.core.params import parse_assignments
    from recombo.data.readers.folders import czsl_settings
    from recombo_stages.scaffold import create_study, parse_bins, parse_bounds, parse_descriptors

    names = {"factors": factors, "known": known, "nuisance": nuisance, "outcome": outcome}
    names |= {"unordered": unordered, "ordered": ordered, "features": features}
    data_only_options = {
        **{key: values and ",".join(values) for key, values in names.items()},
        "bounds": parse_bounds(bounds) if bounds else None,
        "descriptors": parse_descriptors(descriptors) if descriptors else None,
        "bins": parse_bins(bins) if bins else None,
        "pattern": pattern,
        "labels": labels,
        "text": text,
        "group": group,
        "session": session,
    }
    if sum(map(bool, (task, data, train or test))) > 1:
        raise RecomboError("Give only one of --task, --data, or --train with --test.")
    if bool(train) != bool(test):
        raise RecomboError("--train and --test go together. Give both files.")
    for name, value in data_only_options.items():
        if value and not data:
            raise RecomboError(f"--{name} needs --data.")
    flags = {"task": task, "source": source, "path": data, "decimal": decimal, **data_only_options}
    flags |= {"encoding": encoding, "train": train, "test": test}
    options = {f"data.{key}": value for key, value in flags.items() if value is not None}
    if possible:
        options["predict.possible"] = possible
    options = czsl_settings(options | parse_assignments(assignments or []), Path())
    if data and not options.get("data.factors"):
        raise RecomboError("--data needs --factors, as in --factors digit,speaker.")
    create_study(folder, options, tuned and tuned.absolute())
    print(f"Made {folder}. Next:\n  cd {folder}\n  recombo check\n  recombo run")


def _load_study(assignments: list[str] | None) -> "Study":
    """Load the study in the working directory, with the -S overrides applied."""
    from recombo.core.params import load_settings, parse_assignments
    from recombo.data.study import Study

    settings = load_settings(Path("params.yaml"), parse_assignments(assignments or []))
    return Study(Path.cwd(), settings)


@app.command(cls=_Command)
def check(assignments: Assignments = None) -> None:
    """Show how the data is read and split, without training.

    Run it in a study's folder. Changes from -S are tried, but not saved.
    """
    study = _load_study(assignments)
    from recombo_stages.check import check_study, upgrade_study

    console = plain_console()
    check_study(study, console)
    upgrade_study(study.folder, console)


@app.command(cls=_Command)
def run(
    studies: Annotated[
        list[Path] | None, Argument(metavar="[STUDY]...", help="Studies to run together.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Train, select and test the models, and write the report.

    Run it in a study's folder, or name studies. Only stages that are out of date run. Changes from
    -S are saved to params.yaml.
    """
    from recombo_stages.reproduce import reproduce, reproduce_all

    if studies:
        raise typer.Exit(reproduce_all(studies, assignments or [], plain_console()))
    raise typer.Exit(reproduce(_load_study(assignments), plain_console()))


@app.command(cls=_Command)
def tune(assignments: Assignments = None) -> None:
    """Search the hyperparameters, and write outputs/tune/trials.csv and best.yaml.

    Run it in a study's folder. Nothing is tested, and `recombo run` goes on from there. Changes
    from -S are saved to params.yaml.
    """
    from recombo_stages.reproduce import reproduce

    raise typer.Exit(reproduce(_load_study(assignments), plain_console(), only_tuning=True))


for command in COMMANDS:
    app.command(cls=_Command)(command)


@app.command(hidden=True)
def stage(name: str, code: str | None = None) -> None:
    """Run one stage. DVC calls this, with the hash of the code that dvc.yaml was written for."""
    from recombo_stages.relay import request_stage

    if name not in STAGES:
        raise RecomboError(f"{name} is not a stage. The stages are {', '.join(STAGES)}.")
    status = request_stage(name)
    if status is None:
        from recombo_stages.graph import code_version
        from recombo_stages.runner import stage_runner

        if code not in (None, code_version(name)):
            raise RecomboError("dvc.yaml is for another version of recombo. Run `recombo check`.")
        with _load_study([]).locked(), stage_runner(Path.cwd()) as runner:
            status = runner.run(name)
    raise typer.Exit(status)


def main() -> None:
    # Printing λ or × must not crash on a terminal that cannot encode them.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        for argument in sys.argv[1:]:
            refuse_password(argument, "The command line")
        app()
    except (RecomboError, OSError, MemoryError) as error:
        print(f"Error: {error_message(error)}", file=sys.stderr)
        sys.exit(2)
