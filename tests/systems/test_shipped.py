"""The shipped bundles are whole, and their cards say what they really score."""

import pytest

from kit.datasets.patient import Patient
from kit.errors import KitError
from kit.evaluate import evaluate
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.models import load_images, load_model
from kit.networks import hub
from kit.serving.bundle import CARD_FILE, model_card, open_bundle
from kit.serving.classifier import Classifier
from kit.systems import NAMES, find_system
from tests.conftest import ROOT


def test_the_bundles_fit_their_budget():
    sizes = [file.stat().st_size for file in (ROOT / "saved_models").glob("*/*")]
    assert max(sizes) < 45e6 and sum(sizes) < 200e6


@pytest.mark.parametrize("name", [*NAMES, "screen", "ensemble"])
def test_a_bundle_matches_its_checksums_its_card_and_its_preset(name):
    bundle = open_bundle(name)
    assert set(bundle.files()) >= {graph.file for graph in bundle.manifest.graphs.values()}
    assert (bundle.folder / CARD_FILE).read_text(encoding="utf-8") == model_card(bundle.manifest)
    assert bundle.manifest.details["commands"][-1] == f"python tools/ship.py {name} run"
    if name != "ensemble":
        system, preset = find_system(bundle.manifest.system), bundle.manifest.preset
        recorded = system.settings_type.checked(bundle.manifest.settings)
        assert recorded.without_paths() == system.configure(preset).without_paths()
        assert f"--preset {preset} " in model_card(bundle.manifest)


def test_vit8_never_calls_covid():
    point = next(
        point for point in open_bundle("vit8").manifest.operating_points if point.label == "covid19"
    )
    assert not point.validated and "source" in point.not_validated_because


@pytest.mark.parametrize("name", ["chexnet", "vit14"])
def test_it_loads_as_keras_and_agrees_with_its_served_graph(name):
    classifier, patient = Classifier(name), Patient("F", "PA", 70, "effusion")
    inputs = load_images(sample_film(), classifier.manifest.preprocessing)
    if classifier.takes_patient_data:
        try:
            hub.fetch(classifier.manifest.origin.name)
        except KitError:
            pytest.skip("its frozen layers cannot be downloaded")
        inputs = [inputs, patient.vector(classifier.labels)[None]]
    served = classifier.read(read_film(sample_film()), patient).probabilities
    assert abs(load_model(name).predict_on_batch(inputs)[0] - served).mean() < 0.025  # int8


@pytest.mark.parametrize("name", ["ensemble", "screen"])
def test_the_recorded_scores_against_radiologists_can_be_reproduced(real_data, name):
    recorded = open_bundle(name).manifest.evaluations[0]
    measured = evaluate(name, real_data / "nih_expert")
    for part, score in (("readers", "macro_auroc"), ("abnormality", "auroc")):
        ours, theirs = (metrics[part][score]["value"] for metrics in (measured, recorded))
        assert ours == pytest.approx(theirs, abs=0.005)


def test_vit8s_recorded_score_can_be_reproduced(real_data):
    recorded = open_bundle("vit8").manifest.evaluations[0]["macro_auroc"]["value"]
    measured = evaluate("vit8", real_data / "eight_class.csv")["macro_auroc"]["value"]
    assert measured == pytest.approx(recorded, abs=0.005)
