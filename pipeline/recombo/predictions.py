"""The predicted levels that pass from infer and baselines to evaluate."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recombo.data.parquet import opened

# (method, repeat, split) to level indices (rows, factors), in the order of the split's file.
Predictions = dict[tuple[str, int, str], np.ndarray]


def save_predictions(path: Path, predictions: Predictions) -> None:
    rows = [
        {
            "method": method,
            "repeat": repeat,
            "split": split,
            "factors": found.shape[1],
            "levels": found.ravel(),
        }
        for (method, repeat, split), found in predictions.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path, write_page_checksum=True)


def load_predictions(path: Path) -> Predictions:
    with opened(path) as file:
        return {
            (row["method"], row["repeat"], row["split"]): np.array(row["levels"], np.int64).reshape(
                -1, row["factors"]
            )
            for row in file.read().to_pylist()
        }
