"""Which columns of a table become features, and what values they take."""

import numpy as np
import pandas as pd
import pytest

from recombo.data.kinds import KINDS
from recombo.data.loading.files import convert_inputs
from recombo.data.loading.in_memory import dataset_from_memory
from recombo.data.readers.features import feature_names
from support import loaded, refused

ROWS = np.arange(48)
LABELS = pd.DataFrame({"shape": np.array(list("ab"))[ROWS % 2], "color": ROWS // 2 % 2})
SIZES = np.random.default_rng(0).normal(size=48).astype(np.float32)
COATS = np.array(["gloss", "matt", "rough"])[ROWS % 3]
FRAME = LABELS.assign(size=SIZES, coat=COATS)
ENCODED = np.column_stack([SIZES, np.eye(3)[ROWS % 3]])


def dataset_of(frame):
    return dataset_from_memory(frame, ["shape", "color"])


def test_categories_and_booleans_are_the_same_in_memory_and_in_any_file(tmp_path):
    frame = FRAME.assign(is_wet=ROWS % 5 == 0)
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    frame.astype({"coat": "category"}).to_parquet(tmp_path / "t.parquet")
    datasets = [dataset_of(frame), dataset_of(frame.astype({"coat": "category"}))]
    for dataset in [*datasets, *map(loaded, tmp_path.iterdir())]:
        spec = dataset.samples.schema.input
        assert feature_names(spec) == ["size", "coat=gloss", "coat=matt", "coat=rough", "is_wet"]
        np.testing.assert_equal(dataset.samples.inputs, np.column_stack([ENCODED, frame.is_wet]))
    array = frame[["size", "coat"]].to_numpy()
    np.testing.assert_equal(dataset_from_memory(array, LABELS).samples.inputs, ENCODED)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"size": [2.0], "coat": ["wax"]}, "coat=wax"),
        ({"size": [2.0]}, "lacks 1 of the model's features"),
        (np.array([[2.0]]), "coat=gloss"),
    ],
)
def test_a_new_or_absent_category_is_a_gap_with_a_note(inputs, words):
    new = convert_inputs(inputs, dataset_of(FRAME).samples.schema.input)
    np.testing.assert_equal(new.stored, [[2, np.nan, np.nan, np.nan]])
    assert words in new.notes[0]


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("code", LABELS["shape"] + LABELS.color.astype(str), "names them: code"),
        ("copy", LABELS["shape"], "names them: copy"),
        ("skin", LABELS["shape"].map({"a": "soft", "b": "hard"}), "names them: skin"),
        ("breed", LABELS["shape"] + (ROWS // 4 % 2).astype(str), "names them: breed"),
        ("number", 3 + 2 * LABELS.color, "names them: number"),
        ("cell", 0.5 * (ROWS % 4), "names them: cell"),
        ("serial", 1000 + 24 * (ROWS % 2) + ROWS // 2, "names them: serial"),
        ("run", ROWS[::-1] * 3, "not features: run"),
        ("sample", [f"s{row}" for row in ROWS], "not features: sample"),
        ("when", [f"2024-01-0{1 + row % 3}" for row in ROWS], "not features: when"),
        ("when", [f"{1 + row % 3} Mar 2024" for row in ROWS], "not features: when"),
        ("when", [f"March {1 + row % 3}, 2024" for row in ROWS], "not features: when"),
        ("SampleDate", 45_300 + ROWS % 7, "Dates, so not features: SampleDate"),
        ("date", 20_240_101 + ROWS % 7, "Dates, so not features: date"),
    ],
)
def test_labels_identifiers_and_dates_are_features_only_if_named(tmp_path, name, values, words):
    FRAME.assign(**{name: values}).to_csv(tmp_path / "t.csv", index=False)
    dataset = loaded(tmp_path / "t.csv")
    np.testing.assert_equal(dataset.samples.inputs, ENCODED)
    assert words in " ".join(dataset.notes)
    named = loaded(tmp_path / "t.csv", features=name).samples.schema.input
    assert feature_names(named)[0].startswith(name)


def test_categories_that_differ_by_case_stay_apart_with_a_note():
    dataset = dataset_of(FRAME.assign(finish=["Matt", *COATS[1:]]))
    assert "finish=Matt" in feature_names(dataset.samples.schema.input)
    assert "finish has levels that differ only by case" in " ".join(dataset.notes)


@pytest.mark.parametrize("name", ["income", "candidates", "updated"])
def test_only_its_name_makes_a_number_a_date(name):
    dataset = dataset_of(FRAME.assign(**{name: 45_300 + ROWS % 7}))
    assert feature_names(dataset.samples.schema.input)[-1] == name


def test_a_code_in_an_array_is_blanked_in_training_and_in_new_rows():
    array = np.column_stack([SIZES, 1 + LABELS.color, ROWS % 2 + SIZES / 100])
    samples = dataset_from_memory(array, LABELS).samples
    expected = (array * [1, 0, 1]).astype(np.float32)
    np.testing.assert_equal(samples.inputs, expected)
    np.testing.assert_equal(convert_inputs(array, samples.schema.input).stored, expected)


def test_features_without_any_noise_are_kept():
    dataset = dataset_from_memory(np.eye(4)[ROWS % 4], LABELS)
    assert dataset.samples.inputs.sum() == 48 and "may inflate" in dataset.notes[0]


def test_free_text_beside_a_category_asks_for_the_text_column():
    with refused("data.text"):
        dataset_of(LABELS.assign(coat=COATS, review=[f"review {row}" for row in ROWS]))


def test_generated_indicators_become_categories_in_their_proportions():
    spec = dataset_of(FRAME).samples.schema.input
    assert list(KINDS["table"].to_user_format(ENCODED, spec).coat) == list(COATS)
    # Independent indicators mark no category in a third of the rows, and several in others.
    indicators = np.random.default_rng(1).random((3000, 4)) < [0, 0.1, 0.45, 0.45]
    shares = KINDS["table"].to_user_format(indicators, spec).coat.value_counts(normalize=True)
    np.testing.assert_allclose(shares[["gloss", "matt", "rough"]], [0.1, 0.45, 0.45], atol=0.04)
