"""All that recombo needs to know of one kind of input."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from recombo.core.errors import RecomboError
from recombo.data.lazy import AnyRows, LazyItems
from recombo.data.png import data_uri
from recombo.data.readers.request import Request
from recombo.data.readers.source import Source
from recombo.data.schema import InputSpec

if TYPE_CHECKING:
    # Training and search must import without pydantic, as `make gpu` does.
    from recombo.core.settings import Data

_STRIP_FEATURES = 128


@dataclass(frozen=True)
class Preset:
    """What `auto` means for g, h and f."""

    encoder: str
    hidden: int
    slot_size: int
    batch_size: int
    steps: int
    trial_steps: int
    # The full recipe's reconstruction weight, times the inputs' total standard deviation.
    fidelity: float
    norm_weight: float = 0.5
    alpha: float = 0.3
    prediction_weight: float = 10.0
    learning_rate: float = 8e-3
    # Whether few rows shorten the fit. A few hundred are learnt long before the steps are up.
    follows_rows: bool = True


class Kind:
    """The defaults suit a flat row of measurements."""

    dtype: type[np.generic] = np.float32
    # Values are divided by this, to lie between 0 and 1. Without it they are standardised.
    full_scale: float | None = None
    # The axes of a batch over which one mean and one deviation are taken.
    pooled_axes: tuple[int, ...] = (0,)
    # What the `conv` networks slide over: "pixels", "frames" or nothing.
    convolved: str | None = None
    # The name of its augmentation in training/augment.py.
    augmentation: str | None = None
    # Whether each column has a unit of its own, as a table's do.
    has_units = False
    # How to read its pictures in the report.
    caption = ""
    # Those of the files that are each one input.
    suffixes: frozenset[str] = frozenset()
    # Whether a str may be an input itself, and not only a path.
    is_written = False
    # Whether a row of empty cells is an input to answer for.
    keeps_blank_rows = False

    def recognises(self, content: Any) -> bool:
        """Whether a file's contents, or an object, is one input of this kind."""
        return False

    def claims(self, source: Source, data: "Data") -> bool:
        """Whether a user's training data is of this kind."""
        return False

    def learn(self, source: Source, data: "Data", notes: list[str]) -> tuple[InputSpec, AnyRows]:
        """Settles the conversion for a set that it claimed, and applies it."""
        raise NotImplementedError

    def expected_columns(self, spec: InputSpec) -> list[str]:
        return []

    def open_own(self, path: Path, request: Request, spec: InputSpec) -> Source | None:
        """New inputs in a file that only this kind can read. None leaves it to the readers."""
        return None

    def select(self, source: Source, request: Request, spec: InputSpec) -> Source:
        """Finds the inputs in a source of new ones."""
        return source

    def convert(self, source: Source, spec: InputSpec) -> AnyRows:
        """The stored form. Training and prediction both get it here."""
        raise NotImplementedError

    def originals(self, source: Source, spec: InputSpec) -> LazyItems | None:
        """See data/dataset.py."""
        return None

    def describe(self, spec: InputSpec) -> str:
        """What the conversion does, for `check`."""
        return ""

    def rendered(self, rows: np.ndarray, spec: InputSpec) -> Any:
        """Rows of the stored form, real or imagined, as a user would have them."""
        raise RecomboError(f"A row of this model cannot be turned back into a {spec.kind} input.")

    def preset(self, shape: tuple[int, ...], is_paper: bool) -> Preset:
        raise NotImplementedError

    def compositions(self, shape: tuple[int, ...], slots: int) -> list[str]:
        """The built-in compositions that can produce such inputs. The first is the default."""
        return ["sum"]

    def show(self, scaled: np.ndarray, spec: InputSpec) -> dict[str, str]:
        """One scaled row, as an "image" or a "text" for the report."""
        # From −2.5 to 2.5 deviations, with the first axis running upwards.
        return picture(np.atleast_2d(scaled[..., :_STRIP_FEATURES])[None, ::-1] / 5 + 0.5)


def picture(values: np.ndarray) -> dict[str, str]:
    """`values` is (channels, height, width), from 0 to 1."""
    return {"image": data_uri((values.clip(0, 1) * 255).round().astype(np.uint8))}
