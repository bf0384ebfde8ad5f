"""Bundles that users stored give the answers that they gave then."""

import numpy as np
import pandas as pd
import pytest

from kit.datasets.patient import Patient
from kit.models import load_images, load_model
from kit.predict import predict
from kit.serving.bundle import WEIGHTS_FILE, open_bundle, write_bundle
from kit.serving.decisions import calibrated
from kit.serving.gate import allowance_of
from kit.systems.vit14.train import Vit14Run
from kit.text.labeller import nih_labeller
from kit.training.weights import to_store
from tests.released.record import FOLDER, write_inputs


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.mark.parametrize("system", ["vit8", "chexnet", "vit14", "report", "fusion", "quality"])
def test_predictions_are_the_recorded_ones(system, inputs):
    recorded = pd.read_csv(FOLDER / f"{system}.csv", keep_default_na=False)
    predicted = predict(FOLDER / system, inputs)
    if system == "report":  # The same findings are raised, each in the words of its grade.
        for old, new in zip(recorded["report"], predicted["report"], strict=True):
            said, now = map(nih_labeller().values, (old, new))
            assert {name: abs(value) for name, value in now.items()}.items() <= said.items()
            assert any(now.values()) == any(said.values())
    # A flag now quotes fewer of a report's words.
    recorded = recorded.drop(columns=["disagreement_sentences", "report"], errors="ignore")
    predicted = predicted[recorded.columns]
    pd.testing.assert_frame_equal(predicted, recorded, check_dtype=False, atol=2e-3)


@pytest.mark.parametrize("system", ["vit8", "chexnet", "quality"])
def test_their_weights_load_into_todays_networks(system, inputs):
    steps = open_bundle(FOLDER / system).manifest.preprocessing
    floats = load_model(FOLDER / system)(load_images(pd.read_csv(inputs)["path"], steps))
    recorded = pd.read_csv(FOLDER / f"{system}.csv").filter(regex="^p_")
    np.testing.assert_allclose(floats, recorded, atol=0.05)


@pytest.mark.parametrize("system", ["report", "fusion"])
def test_no_weight_of_the_text_models_is_missing(system):
    assert load_model(FOLDER / system).count_params()


def test_vit14_measures_a_patients_part_from_where_it_did_then(tmp_path):
    manifest, random = open_bundle(FOLDER / "vit14").manifest, np.random.default_rng(0)
    labels, side = manifest.labels, manifest.preprocessing.size
    network = Vit14Run.stack_layers(Vit14Run.settings_type.checked(manifest.settings), len(labels))
    model = network.model()
    model.set_weights([random.normal(0, 0.1, weight.shape) for weight in model.weights])
    write_bundle(tmp_path / "old", manifest, {WEIGHTS_FILE: to_store(model)})
    inputs = [random.normal(size=(1, side, side, 1)), Patient("F", age=60).vector(labels)[None]]
    then = np.array([[-1, -1, -1, *np.ones(len(labels)), 0]])
    logits = np.asarray(model(inputs)["logits"] - network.auxiliary(then))
    expected = calibrated(logits, manifest.operating_points, multiclass=False)
    np.testing.assert_allclose(load_model(tmp_path / "old")(inputs), expected, atol=1e-4)


def test_a_copy_of_a_model_that_was_shipped_then_is_still_gated():
    own = open_bundle(FOLDER / "vit14").manifest
    real = own.model_copy(update={"sources": [], "calibration": None})
    then = {"classifier.tflite": "1e27f1d41a2b72eacdbd3cb3f179a3b0b14d547cf7ac29527c6c745b5a1e23a1"}
    assert allowance_of(real) is None
    assert allowance_of(real.model_copy(update={"checksums": then})) == 0
