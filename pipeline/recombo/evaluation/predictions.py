"""The answers that pass from infer and baselines to evaluate."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recombo.data.parquet import opened

# (method, repeat, split) to a row of levels, pixels or tokens for each row of the split's file.
Predictions = dict[tuple[str, int, str], np.ndarray]


def save_predictions(path: Path, predictions: Predictions) -> None:
    rows = [
        {
            "method": method,
            "repeat": repeat,
            "split": split,
            "factors": found.shape[1],
            "levels": found.ravel().astype(np.int32),
        }
        for (method, repeat, split), found in predictions.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, write_page_checksum=True)


def load_predictions(path: Path) -> Predictions:
    with opened(path) as file:
        table = file.read()
        rows = zip(table.drop(["levels"]).to_pylist(), table["levels"].to_numpy(), strict=True)
        return {
            (row["method"], row["repeat"], row["split"]): values.reshape(-1, row["factors"])
            for row, values in rows
        }
