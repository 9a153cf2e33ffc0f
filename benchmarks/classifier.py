"""The CPU seconds of `Classifier().fit` on a made-up table of 5,000 rows, on one core.

Usage: python benchmarks/classifier.py
"""

import time

import numpy as np
from threadpoolctl import threadpool_limits

from common import record
from recombo import Classifier

ROWS, FEATURES, LEVELS = 5000, 100, (8, 6)


def main() -> None:
    random = np.random.default_rng(0)
    y = random.integers(LEVELS, size=(2 * ROWS, len(LEVELS)))
    effects = [random.normal(size=(n, FEATURES))[y[:, k]] for k, n in enumerate(LEVELS)]
    X = sum(effects) + effects[0] * effects[1] + 2 * random.normal(size=(len(y), FEATURES))
    is_hole = y.sum(1) % 4 == 0
    seen = np.flatnonzero(~is_hole)[:ROWS]
    with threadpool_limits(1):
        started = time.process_time()
        model = Classifier(unseen_share=0.5).fit(X[seen], y[seen])
        seconds = time.process_time() - started
    accuracy = model.score(X[is_hole], y[is_hole])
    shape = f"{len(seen):,} rows of {FEATURES} features"
    record("classifier_seconds", seconds, f"{shape}; {model.method_}, {accuracy:.1%} on holes")


if __name__ == "__main__":
    main()
