"""Simulates searches for the best yield: ten random runs, and then four batches of ten.

The arguments name the strategies. Without any, all run, and BayBE only if it is installed.
"""

import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import pandas as pd

from figures import record_measures
from outcomes import DRAWS, read_set
from recombo import Regressor
from suite import process_pool

SETS = ("buchwald", "arylation")
BATCH_SIZE = 10
BATCHES = 5
# Takes all the reactions, the yields measured so far and a seed. Returns the next reactions.
Strategy = Callable[[pd.DataFrame, pd.Series, int], pd.DataFrame]


def at_random(reactions: pd.DataFrame, yields: pd.Series, seed: int) -> pd.DataFrame:
    return reactions.drop(yields.index).sample(BATCH_SIZE, random_state=1000 * seed + len(yields))


def with_recombo(reactions: pd.DataFrame, yields: pd.Series, seed: int) -> pd.DataFrame:
    regressor = Regressor(possible=reactions, random_state=seed)
    return regressor.fit(reactions.loc[yields.index], yields).suggest(BATCH_SIZE)


def with_baybe(reactions: pd.DataFrame, yields: pd.Series, seed: int) -> pd.DataFrame:
    """BayBE's default recommender, on one-hot levels. A level such as 105C is given as a number."""
    from baybe import Campaign
    from baybe.parameters import CategoricalParameter, NumericalDiscreteParameter
    from baybe.searchspace import SearchSpace
    from baybe.settings import Settings
    from baybe.targets import NumericalTarget

    encoded, parameters = reactions.copy(), []
    for name, column in reactions.items():
        if column.str.fullmatch(r"[\d.]+[A-Z]").all():
            encoded[name] = column.str[:-1].astype(float)
            parameters.append(NumericalDiscreteParameter(name, sorted(set(encoded[name]))))
        else:
            parameters.append(CategoricalParameter(name, sorted(set(column))))
    space = SearchSpace.from_dataframe(encoded, parameters)
    campaign = Campaign(space, NumericalTarget(yields.name).to_objective())
    campaign.allow_recommending_already_measured = False
    campaign.add_measurements(encoded.loc[yields.index].join(yields))
    with Settings(random_seed=seed):
        return reactions.loc[row_numbers(encoded, campaign.recommend(BATCH_SIZE))]


STRATEGIES: dict[str, Strategy] = {
    "recombo": with_recombo,
    "random": at_random,
    "baybe": with_baybe,
}


def row_numbers(reactions: pd.DataFrame, chosen: pd.DataFrame) -> list[int]:
    return list(reactions.reset_index().merge(chosen[list(reactions)])["index"])


def distance_from_best(name: str, strategy: str, seed: int) -> float:
    """Every strategy starts from the same random batch."""
    reactions, yields = read_set(name)
    reactions = reactions.astype(str)
    measured = list(np.random.default_rng(seed).permutation(len(yields))[:BATCH_SIZE])
    for _ in range(BATCHES - 1):
        with warnings.catch_warnings(action="ignore"):
            chosen = STRATEGIES[strategy](reactions, yields.loc[measured], seed)
        measured += row_numbers(reactions, chosen)
    assert len(set(measured)) == BATCHES * BATCH_SIZE
    return float(yields.max() - yields.loc[measured].max())


def main() -> None:
    strategies = sys.argv[1:] or [s for s in STRATEGIES if s != "baybe" or find_spec("baybe")]
    with process_pool() as processes:
        for name in SETS:
            for strategy in strategies:
                arguments = ([name] * DRAWS, [strategy] * DRAWS, range(DRAWS))
                distances = enumerate(processes.map(distance_from_best, *arguments))
                record_measures((name, n, {f"campaign: {strategy}": d}) for n, d in distances)


if __name__ == "__main__":
    main()
