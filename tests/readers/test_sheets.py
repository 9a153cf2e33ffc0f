"""One rule for a cell, and one for what is not data, in every kind of table."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recombo.core.params import settings_from
from recombo.data.design import Design, outcome_spec
from recombo.data.loading.files import convert_inputs
from recombo.data.loading.outcomes import build_outcome_dataset, load_outcomes, outcome_table
from recombo.data.loading.possible import open_table, read_combinations, read_possible_for_outcomes
from support import label_names, loaded, refused

GRID = pd.MultiIndex.from_product([list("ABCD"), [20, 40, 60]]).to_frame(False, ["ligand", "temp"])
VALUES = np.random.default_rng(0).normal(0, 2000, 12).round(2)
RUNS = GRID.assign(value=VALUES)
LIGANDS = pd.DataFrame({"ligand": list("ABCDEFGHIJKL"), "value": VALUES})


def saved(frame, folder, name="t.csv"):
    write = {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.astype(str).to_parquet}
    write[name.partition(".")[2]](folder / name, index=False)
    return str(folder / name)


def outcomes(path, **keys):
    keys = {"path": path, "factors": "ligand,temp", "outcome": "value", **keys}
    return load_outcomes(
        settings_from({f"data.{k}": v for k, v in keys.items()}).data, None, Path()
    )


def as_features(path, folder):
    samples = loaded(path, "ligand,temp").samples
    return label_names(samples), samples.inputs.tolist()


def as_labels(path, folder):
    np.save(folder / "x.npy", VALUES[:, None])
    return label_names(loaded(folder / "x.npy", "ligand,temp", labels=path).samples)


def as_outcomes(path, folder):
    samples = outcomes(path).samples
    return samples.schema, samples.labels.tolist(), samples.inputs.tolist()


def as_descriptors(path, folder):
    return outcomes(saved(RUNS, folder, "runs.csv"), descriptors={"ligand": path}).samples.schema


def as_possible(path, folder):
    design = Design(outcomes(saved(RUNS, folder, "runs.csv")).samples.schema)
    design, possible = read_possible_for_outcomes(path, design)
    return design.schema.factors, possible.combinations.tolist()


READERS = [as_features, as_labels, as_outcomes, as_descriptors, as_possible]


def clean_table(read):
    return LIGANDS if read is as_descriptors else RUNS


def with_row(frame, position, **cells):
    row = pd.DataFrame([cells], dtype=object).reindex(columns=frame.columns)
    frame = frame.astype(object)
    return pd.concat([frame[:position], row, frame[position:]], ignore_index=True)


NOT_DATA = {
    "units": lambda t: with_row(t, 0, temp="°C", value="kg"),
    "types": lambda t: with_row(t, 0, ligand="DATA", temp="DATA", value="DATA"),
    "types and units": lambda t: NOT_DATA["types"](NOT_DATA["units"](t)),
    "total": lambda t: with_row(t, 12, ligand="Total", temp="Total", value=VALUES.sum()),
    "sum and mean": lambda t: with_row(
        with_row(t, 12, ligand="SUM:", value=VALUES.sum()), 13, ligand="Grand total", value=1
    ),
    "saved index": lambda t: t.sample(frac=1, random_state=0).sort_index().reset_index(names=""),
    "pandas index": lambda t: t.assign(**{"Unnamed: 0": range(50, 2, -4)}),
    "R's row names": lambda t: t.set_axis(range(50, 2, -4)).reset_index(names="X"),
    "run number": lambda t: t.assign(**{"Run no.": range(50, 2, -4)}),
    "counter": lambda t: t.set_axis(range(1, 13)).reset_index(names="versuch"),
}


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("form", NOT_DATA)
@pytest.mark.parametrize("read", READERS)
def test_what_is_plainly_not_data_changes_nothing(tmp_path, read, form, name):
    expected = read(saved(clean_table(read), tmp_path), tmp_path)
    assert read(saved(NOT_DATA[form](clean_table(read)), tmp_path, name), tmp_path) == expected


@pytest.mark.parametrize("form", NOT_DATA)
def test_it_is_no_factor_or_level_of_a_frame_either(tmp_path, form):
    frame = pd.read_csv(saved(NOT_DATA[form](RUNS), tmp_path))
    for X, y in ((frame, "value"), (frame.drop(columns="value"), frame["value"])):
        given = outcome_table(X, y, None)
        keys = {"data.path": "X", "data.factors": given.factors, "data.outcome": "value"}
        dataset = build_outcome_dataset(given.table, settings_from(keys).data, {})
        assert dataset.samples.schema.factors == {"ligand": (*"ABCD",), "temp": ("20", "40", "60")}
        assert list(dataset.samples.inputs[:, 0]) == list(VALUES) and dataset.notes


@pytest.mark.parametrize("read", READERS)
def test_an_unnamed_total_is_refused(tmp_path, read):
    table = with_row(clean_table(read), 12, ligand="Summe", temp="alle", value=VALUES.sum())
    with refused("line 14", "total"):
        read(saved(table, tmp_path), tmp_path)


def test_subtotals_and_run_names_are_refused_and_a_level_may_be_called_total(tmp_path):
    sums = RUNS.groupby("ligand", as_index=False).value.sum().assign(temp="Total")
    with refused("line 5", "temp is 'Total'"):
        outcomes(saved(pd.concat([RUNS, sums]).sort_values("ligand", kind="stable"), tmp_path))
    with refused("names the runs"):
        outcomes(saved(RUNS.assign(ligand=[f"EX-{n}" for n in range(12)]), tmp_path))
    for word in ("Total", "average"):
        assert len(outcomes(saved(RUNS.replace("D", word), tmp_path)).samples) == 12
        table = LIGANDS[:4].replace("D", word)
        runs = saved(RUNS.replace("D", word), tmp_path, "runs.csv")
        assert not outcomes(runs, descriptors={"ligand": saved(table, tmp_path)}).notes


def test_a_run_number_or_an_empty_column_is_no_factor_and_sparse_remarks_are_refused():
    given = outcome_table(RUNS.assign(reaction=range(101, 113), remarks=None), "value", None)
    assert given.factors == ["ligand", "temp"]
    with refused("remarks is empty in most rows"):
        outcome_table(RUNS.assign(remarks=["redo", *[None] * 11]), "value", None)


SPELLINGS = {
    "percent": "{:.2f}%".format,
    "dollars": lambda v: f"{'-' * (v < 0)}${abs(v):,.2f}",
    "euros": lambda v: f"{v:.2f} €".replace(".", ","),
    "brackets": lambda v: f"({-v:,.2f})" if v < 0 else f"{v:,.2f}",
    "accounts": lambda v: f"($ {-v:.2f})" if v < 0 else f"$ {v:.2f}",
    "trailing minus": lambda v: f"{abs(v):.2f}{'-' * (v < 0)}",
    "unit": "{:.2f} mg/L".format,
    "area": "{:.2f} m2".format,
    "spaces": lambda v: f"{v:,.2f}".replace(",", "\u202f"),
}


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("form", SPELLINGS)
@pytest.mark.parametrize("read", [as_features, as_outcomes, as_descriptors])
def test_a_number_is_read_as_people_write_it(tmp_path, read, form, name):
    expected = read(saved(clean_table(read), tmp_path), tmp_path)
    table = clean_table(read).assign(value=list(map(SPELLINGS[form], VALUES.tolist())))
    assert read(saved(table, tmp_path, name), tmp_path) == expected


@pytest.mark.parametrize("cell", ["about 5", "5 g", "5-10"])
@pytest.mark.parametrize("read", [as_features, as_outcomes, as_descriptors])
def test_an_odd_cell_is_named(tmp_path, read, cell):
    table = clean_table(read).assign(value=[f"{value} mg" for value in VALUES])
    table.loc[6, "value"] = cell
    with refused("line 8", repr(cell)):
        read(saved(table, tmp_path), tmp_path)


def test_a_column_of_mostly_odd_cells_is_not_dropped(tmp_path):
    values = np.where(np.arange(600) % 4, "<LOD", np.arange(600) / 7)
    with refused("line 3", "'<LOD'"):
        loaded(saved(pd.concat([RUNS] * 50).assign(assay=values), tmp_path), "ligand,temp")


def test_new_rows_have_the_unit_of_training_or_none(tmp_path):
    table = RUNS.assign(value=[f"{value} mg" for value in VALUES])
    spec = loaded(saved(table, tmp_path), "ligand,temp").samples.schema.input
    assert convert_inputs({"value": ["5 mg", 6]}, spec).stored.tolist() == [[5], [6]]
    with refused("'5 g'", "the column has mg"):
        convert_inputs({"value": ["5 g"]}, spec)


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_campaign_may_be_mostly_pending_from_its_first_row(tmp_path, name):
    table = RUNS.assign(value=[*["PENDING"] * 8, *VALUES[8:]])
    dataset = outcomes(saved(table, tmp_path, name))
    assert list(dataset.samples.inputs[:, 0]) == list(VALUES[8:])
    assert len(dataset.partly_labelled) == 8


@pytest.mark.parametrize("sheet", ["Ligand", "properties"])
def test_descriptors_may_be_on_a_sheet_of_the_runs_with_names_in_any_column(tmp_path, sheet):
    expected = as_descriptors(saved(LIGANDS, tmp_path), tmp_path)
    with pd.ExcelWriter(path := str(tmp_path / "book.xlsx")) as book:
        RUNS.to_excel(book, sheet_name="runs", index=False)
        table = pd.DataFrame({"smiles": "CC", "mass": VALUES, "name": LIGANDS.ligand})
        table.to_excel(book, sheet_name=sheet, index=False)
    assert outcomes(path, descriptors={"ligand": path}).samples.schema == expected


def test_a_string_of_bits_is_a_descriptor_for_each(tmp_path):
    bits = np.random.default_rng(0).integers(0, 2, (12, 8))
    columns = pd.DataFrame(bits).assign(ligand=LIGANDS.ligand)
    strings = LIGANDS.assign(value=["".join(map(str, row)) for row in bits])
    expected = as_descriptors(saved(columns, tmp_path), tmp_path)
    assert as_descriptors(saved(strings, tmp_path), tmp_path) == expected


def test_possible_ignores_further_columns_but_not_a_factor_by_another_name(tmp_path):
    expected = as_possible(GRID[:5], tmp_path)
    assert as_possible(GRID[:5].assign(value_pred=1.5, who="Ann", cost=3), tmp_path) == expected
    assert as_possible(GRID[:5].add_suffix("_pred"), tmp_path) == expected
    assert len(as_possible(GRID[["ligand"]].assign(who="Ann"), tmp_path)[1]) == 4
    with refused("a column T", "Did you mean temp"):
        as_possible(GRID.rename(columns={"temp": "T"}), tmp_path)


def test_levels_match_within_rounding_and_across_prefixes(tmp_path):
    doses = {20: "100 nM", 40: "0.3333 uM", 60: "1 µM"}
    schema = outcomes(saved(RUNS.assign(temp=RUNS.temp.map(doses)), tmp_path)).samples.schema

    def indices(*names):
        table = open_table({"ligand": ["A"] * len(names), "temp": names}, "rows", schema)
        return read_combinations(table, Design(schema))[1][:, 1].tolist()

    assert indices("0.1 µM", f"{1 / 3} uM", "1e-6 mol/L", "300 nM") == [0, 1, 2, 3]
    for name in ("100", "1 mg"):
        with refused(repr(name), "as in 100 nM"):
            indices(name)


def test_a_stored_model_keeps_the_levels_that_it_read_as_numbers(tmp_path):
    schema = outcomes(saved(RUNS, tmp_path)).samples.schema
    factors = {"compound": ("1a", "2a"), "dose": ("10 nM", "1 uM"), "price": ("$1", "$2")}
    stored = Design(replace(schema, factors=factors, input=outcome_spec(["value"], {})))
    assert list(map(bool, stored.quantities)) == [True, False, False]
