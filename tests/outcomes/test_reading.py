"""Outcomes, descriptors and levels, as people type them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from reactions import FACTORS, reactions
from recombo.core.params import settings_from
from recombo.data.design import Design, Quantities, numeric_levels
from recombo.data.generation import generate_repeats
from recombo.data.loading.outcomes import load_outcomes, open_descriptors, read_descriptors
from recombo.data.loading.possible import read_possible_for_outcomes
from recombo.data.splitting.audit import audit_outcomes
from recombo.data.splitting.outcomes import combination_folds, level_folds
from support import refused


def settings_for(frame, folder, separator=",", **keys):
    frame.to_csv(folder / "rows.csv", index=False, sep=separator)
    data = {"path": str(folder / "rows.csv"), "factors": FACTORS, "outcome": "yield"}
    keys = {
        key.replace("__", ".") if "__" in key else f"data.{key}": v
        for key, v in (data | keys).items()
    }
    return settings_from(keys)


def load(frame, folder, **keys):
    return load_outcomes(settings_for(frame, folder, **keys).data, None, Path())


def with_cells(*cells):
    frame = reactions()[:12].astype({"yield": object})
    frame.loc[: len(cells) - 1, "yield"] = list(cells)
    return frame


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("85%", 85),
        ("85 %", 85),
        (" 7.5 ", 7.5),
        ("−3", -3),
        ("1e-3", 0.001),
        ("0", 0),
        ("８５％", 85),
    ],
)
def test_a_plain_number_is_read(tmp_path, cell, value):
    dataset = load(with_cells(cell), tmp_path)
    assert dataset.samples.inputs[0, 0] == value and not dataset.notes


@pytest.mark.parametrize(
    "cell",
    ["n.d.", "PENDING", "inf", "#DIV/0!"],
)
def test_a_word_is_named_with_its_line_and_never_becomes_a_number(tmp_path, cell):
    frame = with_cells(1.5, cell)
    dataset = load(frame, tmp_path)
    assert list(dataset.samples.inputs[:, 0]) == list(frame["yield"].drop(1))
    assert repr(cell) in dataset.notes[0] and "line 3" in dataset.notes[0]
    with refused(repr(cell), "line 3"):
        load(frame, tmp_path, unlabelled="refuse")


@pytest.mark.parametrize(("cell", "value"), [("<5", 5), ("≤ 0.5", 0.5), (">95%", 95), ("<=-2", -2)])
def test_a_result_beyond_a_limit_counts_as_that_limit(tmp_path, cell, value):
    dataset = load(with_cells(1.5, cell), tmp_path)
    assert list(dataset.samples.inputs[:2, 0]) == [1.5, value]
    assert "count as that limit" in dataset.notes[0]


@pytest.mark.parametrize(
    "cell", ["trace", "<LOD", "below LOQ", "Not detected", "12a", "5-10", "85 ± 3", "~40"]
)
def test_a_result_that_is_no_number_is_refused(tmp_path, cell):
    with refused(repr(cell), "line 3", "they must count"):
        load(with_cells(1.5, cell), tmp_path)


@pytest.mark.parametrize("unit", ["", "%", " mg/L"])
def test_decimal_commas_and_a_shared_unit_change_nothing(tmp_path, unit):
    frame = reactions()
    typed = frame.assign(**{"yield": frame["yield"].astype(str).str.replace(".", ",") + unit})
    assert list(load(typed, tmp_path, separator=";").samples.inputs[:, 0]) == list(frame["yield"])


def test_percentages_beside_fractions_and_a_column_of_words_are_refused(tmp_path):
    with refused("percentages", "line 2", "fractions", "line 3"):
        load(with_cells("85%", *[0.5] * 11), tmp_path)
    with refused("not numbers", "'high'"):
        load(with_cells(*["high"] * 12), tmp_path)
    with refused("at least 3"):
        load(with_cells(*[None] * 10), tmp_path)


@pytest.mark.parametrize(
    ("levels", "values"),
    [
        (["90C", "105 C", "120"], [90, 105, 120]),
        (["0,5M", "1,125M"], [0.5, 1.125]),
        (["-78 °C", "0", "1e2 °C"], [-78, 0, 100]),
        (["1 uM", "100 nM", "0"], [1, 0.1, 0]),
        (["30 min", "2 h", "1 day"], [30, 120, 1440]),
        (["20C", "40 °C", "60℃"], [20, 40, 60]),
        (["1 mg/mL", "500 µg/ml", "2 g/L"], [1, 0.5, 2]),
        (["1 uM", "100 nM", "5"], None),
        (["1 uM", "100 mg"], None),
        (["1.1", "1.9", "1.10"], None),
        (["007", "7", "8"], None),
        (["1a", "2a", "3a"], None),
        (["2-iodopyridine", "3-iodopyridine"], None),
        (["1", "none"], None),
    ],
)
def test_levels_are_numeric_only_if_all_measure_one_thing(levels, values):
    quantities = numeric_levels(levels)
    assert (quantities and list(quantities.values)) == values


def test_numeric_levels_are_sorted_by_value_and_their_spellings_merge(tmp_path):
    frame = reactions()
    frame["heat"] = frame.heat.map({"20C": "0.25M", "60C": "0.5M", "100C": "0.125M"})
    frame.loc[frame.heat.eq("0.5M").idxmax(), "heat"] = "0.50 M"
    design = Design(load(frame, tmp_path).samples.schema)
    assert list(design.quantities[2].values) == [0.125, 0.25, 0.5]


def test_a_number_may_have_the_other_decimal_mark_and_a_word_among_numbers_is_named(tmp_path):
    quantities = Quantities.parse(["0.5M", "1.125M"])
    assert [quantities.value_of(name) for name in ("0,7 M", "1,125", "2,250")] == [0.7, 1.125, 2250]
    (note,) = load(reactions().replace({"20C": "cold"}), tmp_path).notes
    assert "heat have no order" in note and "'cold'" in note


def test_descriptors_add_their_levels_and_bad_ones_are_named(tmp_path):
    (tmp_path / "about").mkdir()
    table = pd.DataFrame(
        {"name": [f"L{n}" for n in range(1, 10)], "size": range(9), "smiles": "CC"}
    )
    path = tmp_path / "about/Ligand.csv"

    def described(table):
        table.to_csv(path, index=False)
        return load(reactions(), tmp_path, descriptors=str(tmp_path / "about"))

    dataset = described(table)
    design = Design(dataset.samples.schema)
    assert design.schema.factors["ligand"] == tuple(f"L{n}" for n in range(10))
    sizes = design.descriptors[0][:, 0]
    assert sizes[0] == 0 and sizes[1:] == pytest.approx(
        (np.arange(9) - 4) / np.std(range(9)), abs=1e-5
    )
    assert "smiles" in dataset.notes[0] and "no row for L0" in dataset.notes[1]
    for bad, words in (
        (table.assign(size=[*range(8), "big"]), ["line 10", "'big'"]),
        (pd.concat([table, table[:1].assign(size=5)]), ["L1 has another row"]),
        (table.assign(name=list("abcdefghi")), ["describes no level of ligand"]),
        (table.drop(columns="size"), ["no column of numbers"]),
    ):
        with refused(*words):
            described(bad)
    with refused("'ligands' is not a factor", "Did you mean ligand?"):
        load(reactions(), tmp_path, descriptors={"ligands": str(path)})


def test_descriptors_in_memory_name_their_levels_in_any_unambiguous_way(tmp_path):
    data = settings_for(reactions(), tmp_path).data
    frame = pd.DataFrame({"size": [1.5, 2.5]}, ["L0", "L1"])
    for given in (frame, frame["size"], frame.reset_index(), {"L0": 1.5, "L1": 2.5}):
        (table,) = open_descriptors({"ligand": given}, data, Path()).values()
        described = read_descriptors(table, ["ligand"], ["L0"], data, [])
        assert described.T.to_dict("list") == {"L0": [1.5], "L1": [2.5]}
    (table,) = open_descriptors({"ligand": frame.reset_index(drop=True)}, data, Path()).values()
    with refused("describes no level", "a column called ligand"):
        read_descriptors(table, ["ligand"], ["L0"], data, [])


def test_a_possible_table_may_have_some_factors_and_no_misspelt_one(tmp_path):
    rows = load(reactions(), tmp_path).samples
    design = Design(rows.schema)
    _, possible = read_possible_for_outcomes({"Heat": [20, 60], "base": ["CsF", "DBU"]}, design)
    allowed = {
        tuple(rows.schema.names_of(row)[1:]) for row in rows.labels[possible.allows(rows.labels)]
    }
    assert allowed == {("CsF", "20C"), ("DBU", "60C")}
    with refused("column bases", "Did you mean base?"):
        read_possible_for_outcomes({"bases": ["CsF"]}, design)
    with refused("row 2", "'csf' is not a level of base", "CsF"):
        read_possible_for_outcomes({"base": ["DBU", "csf"]}, design)
    with pytest.warns(UserWarning, match="knows nothing about.*LiOH"):
        assert (
            "LiOH"
            in read_possible_for_outcomes({"base": ["LiOH"]}, design)[0].schema.factors["base"]
        )


def both_orders():
    genes = list("ABCDEFG")
    pairs = [(a, b, 1.0) for a in genes for b in genes if a != b and b != "G"]
    return pd.DataFrame(pairs, columns=["first", "second", "yield"])


def test_mirrors_and_repeats_stay_on_one_side_and_equal_outcomes_are_no_duplicates(tmp_path):
    names = ["first", "second"]
    settings = settings_for(both_orders(), tmp_path, factors=names, unordered=names)
    splits = next(generate_repeats(settings, Path())).splits
    train, test = splits["train"], splits["test_unseen"]
    assert train.schema.factors["second"] == tuple("ABCDEFG")
    assert len(train) + len(test) == 36 and len(np.unique(test.labels, axis=0)) == 5
    assert not set(map(frozenset, train.labels.tolist())) & set(
        map(frozenset, test.labels.tolist())
    )
    folds = combination_folds(train, 4, 0)
    assert sorted(np.concatenate([fold.validation for fold in folds])) == list(range(len(train)))
    mirrored = replace(test.take(slice(1)), labels=train.labels[:1, ::-1])
    with refused("is in test_unseen and in train"):
        audit_outcomes(train, mirrored)


def test_a_listed_pair_is_held_out_in_both_orders(tmp_path):
    names, split = (
        ["first", "second"],
        {"split__holdout": "list", "split__combinations": [["C", "A"]]},
    )
    settings = settings_for(both_orders(), tmp_path, factors=names, unordered=names, **split)
    assert (
        next(generate_repeats(settings, Path())).splits["test_unseen"].labels.tolist()
        == [[0, 2]] * 2
    )


def test_groups_and_whole_levels_stay_on_one_side(tmp_path):
    frame = reactions().assign(plate=np.arange(120) // 10)
    frame.loc[frame.ligand == "L7", "yield"] = None
    splits = next(generate_repeats(settings_for(frame, tmp_path, group="plate"), Path())).splits
    train = splits["train"]
    assert len(set(splits["test_unseen"].sources[:, 0])) == 3
    for fold in combination_folds(train, 3, 0):
        assert not set(train.sources[fold.train, 0]) & set(train.sources[fold.validation, 0])
    folds = level_folds(train, 3, 0)
    assert len(folds) == 3
    for fold in folds:
        assert not set(train.labels[fold.train, 0]) & set(train.labels[fold.validation, 0])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"outcome": "base"}, ["base twice"]),
        ({"unordered": "ligand"}, ["2 to 4"]),
        ({"unordered": "ligand,solvent"}, ["solvent in unordered"]),
        ({"nuisance": "day"}, ["nuisance", "does not apply"]),
        ({"model__finetune": True}, ["does not apply to an outcome"]),
    ],
)
def test_settings_that_do_not_fit_an_outcome_are_refused(tmp_path, keys, words):
    with refused(*words):
        settings_for(reactions(), tmp_path, **keys)
