"""The `recombo` command. Slow imports are inside the commands, to keep --help fast."""

import atexit
import gc
import sys
from collections import Counter
from inspect import Parameter, Signature, signature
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


# The options of `init` that each set a key of params.yaml, with their help.
_DATA_OPTIONS = {
    "task": "A built-in task, in place of your own data: overlapping-digits, colored-digits, "
    "compound-words, colored-shapes, scan-jump, scan-turn-left, scan-around-right, scan-length or "
    "scan-simple.",
    "source": "For digit tasks: mnist, or a folder of IDX files.",
    "data": "A table, an array or .h5ad file, or a folder of images or audio.",
    "factors": "The label columns to predict, such as drug,cell_line.",
    "known": "Label columns that are given for new rows, such as subject.",
    "nuisance": "Label columns to model but not predict, such as batch,site.",
    "outcome": "Numeric columns to predict from the factors, such as yield,purity.",
    "bounds": "An outcome's limits: yield=0,100, or rate=0,inf.",
    "descriptors": "Features of a factor's levels: FACTOR=FILE, or a folder of FACTOR.csv.",
    "unordered": "Factors whose order does not matter, such as drug_a,drug_b.",
    "ordered": "Factors whose levels are numbers with an order, such as dose.",
    "possible": "A table of the combinations that can occur.",
    "bins": "Bin a numeric factor: dose=4 for 4 bins, or dose=1,10 for edges.",
    "pattern": "Read the labels from file names: '{digit}_{speaker}_{take}.wav'.",
    "labels": "A table of labels for a folder or an array.",
    "features": "The feature columns, with wildcards, such as '*_N,age'.",
    "text": "A column of free text to use as the input.",
    "group": "COLUMN[:REGEX] whose groups each stay in one split, or none.",
    "session": "The column of each row's recording session: its day or batch.",
    "decimal": "The decimal mark, '.' or ',', if it cannot be detected.",
    "encoding": "The encoding of text files that are not UTF-8, such as gbk or cp1250.",
    "train": "Sequence pairs to train on: `IN: … OUT: …` lines or TSV.",
    "test": "The sequence pairs to test on.",
}
_REPEATABLE_OPTIONS = (
    *("factors", "known", "nuisance", "outcome", "unordered", "ordered", "features"),
    *("bounds", "descriptors", "bins"),
)


def _with_data_options(command: Any) -> Any:
    """Declare `_DATA_OPTIONS` in place of the command's `**flags`, for Typer to read."""
    argument, *others, _ = signature(command).parameters.values()
    options = []
    for name, text in _DATA_OPTIONS.items():
        kind = list[str] | None if name in _REPEATABLE_OPTIONS else str | None
        annotation = Annotated[kind, Option(help=text)]  # type: ignore[valid-type]
        options.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = Signature([argument, *options, *others])
    return command


@app.command(cls=_Command)
@_with_data_options
def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="The new study's folder.")],
    *,
    tuned: Annotated[
        Path | None,
        Option("--from", metavar="STUDY", help="Start from a study's settings, as it tuned them."),
    ] = None,
    assignments: Assignments = None,
    **flags: Any,
) -> None:
    """Create a study: a folder with the settings for one data set."""
    from recombo_stages.scaffold import create_study, parse_flags

    create_study(folder, parse_flags(flags, assignments or []), tuned and tuned.absolute())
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
        from recombo_stages.runner import Runner

        if code not in (None, code_version(name)):
            raise RecomboError("dvc.yaml is for another version of recombo. Run `recombo check`.")
        with _load_study([]).locked(), Runner(Path.cwd()) as runner:
            status = runner.run(name)
    raise typer.Exit(status)


def main() -> None:
    # A last garbage collection over PyTorch's and MLflow's objects would take a second.
    atexit.register(gc.freeze)
    # Printing λ or × must not crash on a terminal that cannot encode them.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        for argument in sys.argv[1:]:
            refuse_password(argument, "The command line")
        app()
    except (RecomboError, OSError, MemoryError) as error:
        print(f"Error: {error_message(error)}", file=sys.stderr)
        sys.exit(2)
