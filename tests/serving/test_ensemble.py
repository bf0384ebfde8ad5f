"""The ensemble, the abnormality score and a finding's side."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, logit

from kit.calibrate import calibrate
from kit.imaging.heatmap import HeatMap
from kit.imaging.preprocess import Region, prepare, resize
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.labels import FINDINGS, urgency
from kit.predict import predict
from kit.read import read
from kit.scoring.ensemble import checked_by_radiologists
from kit.serving.anatomy import MIRRORED, Segmenter
from kit.serving.classifier import Classifier
from kit.serving.decisions import OperatingPoint, abnormality_logit
from kit.serving.examination import side_of
from kit.text.labeller import nih_labeller
from tests.conftest import save_film


@pytest.fixture(scope="module")
def film():
    return read_film(sample_film())


def test_it_is_the_mean_of_the_shipped_classifiers(film):
    ensemble, chexnet, vit14 = map(Classifier, ("ensemble", "chexnet", "vit14"))
    image, side = prepare(film.pixels, chexnet.manifest.preprocessing)[0], 196
    logits = chexnet.forward(image)["logits"], vit14.forward(resize(image, side, side))["logits"]
    expected = np.mean(logits, axis=0)
    expected[FINDINGS.index("cardiomegaly")] += 10 * (Segmenter().read(film).ratio - 0.5)
    np.testing.assert_allclose(ensemble.read(film).logits, expected, atol=1e-5)
    assert ensemble.labels == list(FINDINGS) and ensemble.checksum == chexnet.checksum


def test_an_urgent_finding_is_raised_sooner():
    points = {p.label: p for p in Classifier("ensemble").manifest.operating_points if p.validated}
    minor = [point.present_above for label, point in points.items() if urgency(label) == 1]
    assert points["pneumothorax"].present_above < min(minor)


def test_radiologists_move_a_threshold_only_as_far_as_they_agree():
    chances = np.repeat([0.15, 0.45, 0.8], 6)
    truths = {
        "atelectasis": chances > 0,
        "effusion": chances > 0,  # It is not minor.
        "nodule": (chances > 0.5) & (np.arange(18) < 17),
        "infiltration": chances < 0,
    }
    usual = {"scale": 1, "bias": 0, "prevalence": 0.1, "present_above": 0.2}
    checked = SimpleNamespace(
        readings=[SimpleNamespace(logits=np.full(4, logit(chance))) for chance in chances],
        targets=np.array(list(truths.values()), float).T,
    )
    points = checked_by_radiologists([OperatingPoint(label=n, **usual) for n in truths], checked)
    assert [(point.present_above, point.stated_above) for point in points] == [
        (0.09, 0.4), (0.2, 0.4), (0.2, 0.5), (0.2, 1),
    ]  # fmt: skip


def test_abnormality_is_the_chance_of_any_finding():
    logits = np.array([[-1.0, 0.5, -3], [-40, -40, -40]])
    expected = logit(1 - (1 - expit(logits[0])).prod())
    assert abnormality_logit(logits)[0] == pytest.approx(expected)
    assert abnormality_logit(logits, np.array([2, 0]))[0] == pytest.approx((expected + 2) / 2)
    assert np.isfinite(abnormality_logit(logits)).all()


def test_the_reading_has_the_ensembles_abnormality_and_its_draft_follows_the_grades():
    (study,), row = read(sample_film()), predict("ensemble", sample_film()).iloc[0]
    assert study["abnormality"] == row["abnormality"] > 0.8
    said = nih_labeller().values(study["report"])
    assert {name for name in said if said[name] == -1} <= set(study["possible"])
    assert {name for name in said if said[name] == 1} <= {*study["findings"]} - {*study["possible"]}
    assert any(said.values())


def test_a_side_is_the_patients_and_needs_most_of_the_evidence(film):
    anatomy = Segmenter().read(film)

    def side(*columns, outlines=anatomy):
        grid = np.zeros((7, 7), np.float32)
        grid[3, list(columns)] = 9
        return side_of(HeatMap(grid, Region()), outlines)

    assert 0.4 < anatomy.midline < 0.6
    assert (side(1), side(5), side(1, 5), side()) == ("right", "left", "", "")
    assert side(1, outlines=replace(anatomy, activation_maps=0 * anatomy.activation_maps)) == ""


@pytest.mark.parametrize("model", ["chexnet", "screen", "vit8"])
def test_a_mirrored_film_gets_a_caution(model, film, tmp_path):
    for name, pixels in (("a", film.pixels), ("b", film.pixels[:, ::-1])):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png", compress_level=1)
    assert predict(model, tmp_path)["cautions"].tolist() == ["", MIRRORED]
    if model == "chexnet":
        (mirrored,) = read(tmp_path / "b.png")
        assert MIRRORED in mirrored["cautions"] and not mirrored["sides"]


def test_a_site_can_calibrate_the_ensemble_and_read_with_it(tmp_path):
    rows = ["path,effusion,abnormal"]
    for number in range(24):
        ill = int(number < 6)
        film = save_film(tmp_path / f"{number}.png", number, ["effusion"] * ill)
        rows.append(f"{film.name},{ill},{ill}")
    (tmp_path / "site.csv").write_text("\n".join(rows))
    manifest = calibrate("ensemble", tmp_path / "site.csv", tmp_path / "site").bundle.manifest
    assert manifest.abnormality.prevalence == 0.25 and "commands" not in manifest.details
    (study,) = read(sample_film(), models=tmp_path / "site")
    assert "effusion" in study["not_assessed"] and "effusion" not in study["report"]
