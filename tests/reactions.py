"""A made-up grid of reactions, for the tests of outcomes."""

from itertools import product

import numpy as np
import pandas as pd

FACTORS = ["ligand", "base", "heat"]


def reactions(noise=1.0):
    """120 shuffled rows. The ligand's activity multiplies the base's, and heat adds to both."""
    random = np.random.default_rng(0)
    ligands = {f"L{number}": 1 + number / 2 for number in range(8)}
    bases = dict(zip(["KOAc", "CsF", "DBU", "NaH", "TEA"], [2, 5, 8, 11, 14], strict=True))
    frame = pd.DataFrame(product(ligands, bases, ["20C", "60C", "100C"]), columns=FACTORS)
    signal = frame.ligand.map(ligands) * frame.base.map(bases) + frame.heat.str[:-1].astype(int) / 5
    frame["yield"] = (signal + noise * random.normal(size=len(frame))).round(2)
    return frame.sample(frac=1, random_state=0).reset_index(drop=True)


def write_reactions(path, rows=None):
    frame = reactions()[:rows]
    frame.to_csv(path, index=False)
    return frame
