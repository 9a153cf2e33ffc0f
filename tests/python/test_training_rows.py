"""What a stored model and its report hold of the training rows."""

import io
import re
from base64 import b64decode

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from PIL import Image
from scipy.spatial.distance import cdist

import recombo
from recombo.data.projection import Projection
from recombo.data.schema import FINAL_FIT
from recombo.model.files import read_model
from support import CHECKOUT, additive_samples, refused, study_in


def test_no_stored_array_has_a_row_or_its_residual():
    samples = additive_samples(rows_each=10, features=60, noise=1)
    # The last combination has a single row.
    X, y = samples.inputs[:-9], samples.labels[:-9]
    model = recombo.Classifier("additive", settings={"train.steps": 5}).fit(X, y).model_
    residuals = X - pd.DataFrame(X).groupby(4 * y[:, 0] + y[:, 1]).transform("mean").to_numpy()
    stored = model.stored.sampler
    assert cdist(stored.observed.means, X, "chebyshev").min() > 0.3
    assert cdist(stored.residuals, residuals[:-1], "cosine").min() > 0.25


def test_the_memory_keeps_no_rows_slots_together(table_study):
    stored = read_model(table_study / "outputs/model")
    model, rows = stored.slots.network(), study_in(table_study).splits.read(0, FINAL_FIT)
    slots = model.g(model.preprocess(stored.projection(rows.inputs)))
    first, second = (cdist(model.memory[:, k], slots[:, k]).argmin(1) for k in range(2))
    assert len(set(first)) == len(rows) and (first == second).mean() < 0.05


def test_photos_are_on_the_local_page_alone(image_study):
    outputs = image_study / "outputs"
    photos = list(map(Image.open, image_study.parent.glob("files/*")))
    stored = (outputs / "model/weights.safetensors").read_bytes()
    assert not any(np.transpose(photo, (2, 0, 1)).tobytes() in stored for photo in photos)

    def shown(page):
        texts = re.findall(r"data:image/png;base64,([\w+/=]+)", (outputs / page).read_text())
        pictures = {Image.open(io.BytesIO(b64decode(text))).tobytes() for text in texts}
        return sum(photo.tobytes() in pictures for photo in photos)

    assert shown("examples.html") > 5 and not shown("report.html")
    assert "outputs/examples.html" in (outputs / "report.html").read_text()


def test_without_training_rows_it_predicts_alike_and_holds_nothing_by_row(table_study, tmp_path):
    model, rows = recombo.load(table_study / "outputs/model"), pd.read_csv(table_study / "rows.csv")
    model.save(tmp_path / "model", training_rows=False)
    reduced = recombo.load(tmp_path / "model")
    columns = ["shape_pred", "color_pred"]
    assert (reduced.predict(rows)[columns] == model.predict(rows)[columns]).all(
        axis=1
    ).mean() > 0.98
    with refused("training_rows=False"):
        reduced.imagine({"shape": "star", "color": "red"})

    before, after = (
        safetensors.numpy.load_file(folder / "weights.safetensors")
        for folder in (table_study / "outputs/model", tmp_path / "model")
    )
    memory = "fits/slots/weights/memory"
    n_rows = len(before[memory])

    def per_row(arrays):
        return [name for name, array in arrays.items() if n_rows in array.shape]

    assert len(per_row(before)) == 3 and not per_row(after)
    assert 0 < len(after[memory]) <= n_rows / 10
    assert cdist(after[memory][:, 0], before[memory][:, 0]).min() > 1e-3


def test_the_rows_in_a_projection_of_format_3_are_removed(tmp_path):
    folder = CHECKOUT / "tests/fixtures/format-3/wide"
    model = recombo.load(folder / "model")
    model.save(tmp_path / "model", training_rows=False)
    reduced = recombo.load(tmp_path / "model")
    assert len(model.stored.projection.own) and type(reduced.stored.projection) is Projection
    assert set(reduced.stored.projection.arrays) <= {"mean", "scale", "basis", "knee"}
    assert np.isfinite(reduced.predict(folder / "input.csv").confidence).all()


def test_a_users_own_method_draws_a_warning(table_study, tmp_path):
    classifier = recombo.Classifier("sklearn.svm:SVC", folds=2, settings={"train.steps": 2})
    classifier.fit(table_study / "rows.csv", ["shape", "color"])
    with pytest.warns(UserWarning, match="SVC is saved as it is"):
        classifier.save(tmp_path / "model", training_rows=False)
