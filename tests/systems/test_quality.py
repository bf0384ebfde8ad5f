"""quality: the contrast, where its labels come from, its thresholds, and what it says."""

import json
import shutil

import cv2
import keras
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from kit.calibrate import calibrate
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.evaluate import evaluate
from kit.imaging.film import Film
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.models import build_model, load_images, load_model
from kit.networks import backbones, hub, vit
from kit.predict import predict
from kit.scoring.recorded import curves
from kit.serving.bundle import open_bundle
from kit.serving.decisions import calibrated
from kit.serving.quality import QualityChecker
from kit.systems.quality import train as fault_films
from kit.systems.quality.data import LABELS_FROM, load_films
from kit.systems.quality.evaluate import fit_fault_points, within_budget
from kit.systems.quality.simulation.simulator import FAULTS
from kit.systems.quality.triplets.wordings import write_report
from kit.train import train
from tests.conftest import ROOT, save_film
from tests.imaging.dicom_files import dicom
from tests.reference.inputs import grey_image
from tools.real_faults import real_faults

CLIP = ROOT / "tests/reference/whole_clip"


def without_top(pixels):
    return np.ascontiguousarray(pixels[round(0.3 * len(pixels)) :])


@pytest.fixture(scope="module")
def film():
    return read_film(sample_film()).pixels


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three sources: bare films, films with reports, and films with a fault column."""
    folder, random = tmp_path_factory.mktemp("quality"), np.random.default_rng(0)
    for number in range(40):
        save_film(folder / f"bare/{number}.png", number)
    rows = []
    for number in range(100):
        path, cut = save_film(folder / f"films/{number}.png", 100 + number), number % 2
        if cut:
            Image.fromarray(without_top(np.array(Image.open(path)))).save(path)
        report = f"Film {number}. " + write_report(["apex_cut_off"] * cut, random)
        rows.append({"path": path, "apex_cut_off": cut, "report": report})
    table = pd.DataFrame(rows).assign(split=["train"] * 60 + ["val"] * 28 + ["test"] * 12)
    table[:60].drop(columns="apex_cut_off").to_csv(folder / "reports.csv", index=False)
    table[60:].drop(columns="report").to_csv(folder / "columns.csv", index=False)
    data = [folder / name for name in ("bare", "reports.csv", "columns.csv")]

    def read_by_heart(reports, knowledge, *_):  # test_triplets.py trains the real readers.
        said = table.set_index("report").loc[reports, ["apex_cut_off"]].reset_index(drop=True)
        yield from ()
        return said.reindex(columns=knowledge.labels, fill_value=0), {}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fault_films, "label_reports", read_by_heart)
        return train("quality", data, "tiny", {"epochs": 6, "labelled_copies": 1}, folder / "run")


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """Settings for a small CLIP, and the cosines of its class token and patches with two texts."""
    recorded = json.loads((CLIP / "recorded.json").read_text())
    shutil.copytree(CLIP, tmp_path / "clip")
    words = Tokenizer(models.WordPiece({w: at for at, w in enumerate(recorded["words"])}))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.post_processor = processors.TemplateProcessing([{"ids": [7]}, {"seq": "A"}, {"ids": [8]}])
    (tmp_path / "clip/tokenizer.json").write_text(words.to_str())
    spec, folder = vit.read_spec(hub.read_config(CLIP)), str(tmp_path / "clip")
    small = backbones._vit_backbone(spec, backbones._symmetric_rgb, folder)
    monkeypatch.setitem(backbones.BACKBONES, "clip_b16", small)
    (tmp_path / "knowledge.toml").write_text(
        '[faults.my_own]\ntriplet = ["lung apex", "is", "cut off"]\nadvice = "Raise it."\n'
        'opposite = ["lung apex", "is", "included"]\nnames = ["missing apex"]'
    )
    settings = {"contrast_weights": folder, "size": 32, "projection": 8}
    return settings | {"knowledge": str(tmp_path / "knowledge.toml")}, np.array(recorded["cosines"])


@pytest.mark.parametrize(("contrast_with", "train_text"), [("patches", True), ("global", False)])
def test_the_contrast_follows_the_papers_equations_on_clip(clip, contrast_with, train_text):
    settings, cosines = clip
    changes = {"contrast_with": contrast_with, "train_text": train_text}
    model = build_model("quality", "paper", settings | changes)
    cosines = cosines[1:] if contrast_with == "patches" else cosines[:1]
    shares = np.exp(20 * cosines[:, 0]) / np.exp(20 * cosines[:, 0]).sum()
    positive, negative = np.exp(shares @ cosines / 0.07)
    ours = model.predict_on_batch(grey_image(32))[0, 0]
    assert np.log(ours / (1 - ours)) == pytest.approx(np.log(positive / negative), abs=5e-3)


def test_the_paper_preset_trains_both_encoders_and_the_temperature(clip):
    model = build_model("quality", "paper", clip[0])
    layers = [model.get_layer(name) for name in ("patches", "sentences", "head_contrast")]
    before = [layer.get_weights()[0] for layer in layers]
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", run_eagerly=True)
    model.train_on_batch(grey_image(32), np.array([[0.5]]))
    assert all(
        (layer.get_weights()[0] != old).any() for layer, old in zip(layers, before, strict=True)
    )


def test_the_image_only_ablation_opens_no_text_encoder():
    settings = {"contrast_with": "none", "text_weights": "/no/such/folder"}
    assert build_model("quality", "tiny", settings).output_shape == (None, 13)


def test_each_source_gets_its_labels_in_its_own_way(run):
    manifest = open_bundle(run.folder).manifest
    _, reports, _, varied = manifest.sources
    names = ["columns", "reports", "simulated_bare", "simulated_reports"]
    assert [source.name for source in manifest.sources] == names
    assert reports.positives == {"apex_cut_off": 30}
    # Only `train` is varied: a faulty film three times, and a sound one once.
    faulty = varied.positives["apex_cut_off"] / 3
    assert varied.films == {"train": reports.films["train"] + 2 * faulty, "val": 0, "test": 0}
    found = pd.read_csv(run.folder / "report_labels.csv")
    assert found["path"][found["apex_cut_off"] == 1].str.contains(r"[13579]\.png").all()
    assert [point.label for point in manifest.operating_points if point.validated] == [
        "apex_cut_off"
    ]
    assert run.metrics["real"]["labels"]["apex_cut_off"]["auroc"]["value"] > 0.9
    drawn = curves(manifest.evaluations[0]["real"])
    assert drawn.query("false_positive_rate == 0")["sensitivity"].max() > 0.8


def test_stored_text_vectors_give_the_trained_models_scores(run):
    files = sorted((run.folder / "simulated/films").iterdir())[:16]
    floats = load_model(run.folder).predict_on_batch(
        load_images(files, open_bundle(run.folder).manifest.preprocessing)
    )
    assert np.abs(predict(run.folder, files).filter(like="p_").to_numpy() - floats).mean() < 0.015


def test_simulated_films_validate_nothing_even_in_calibration(run, tmp_path):
    refitted = calibrate(run.folder, run.folder / "simulated", tmp_path / "site").bundle.manifest
    assert not any(
        r.validated
        for r in refitted.operating_points
        if r.label not in refitted.calibration.not_refitted
    )
    with pytest.raises(KitError, match="no fault labels"):
        evaluate(run.folder, run.folder.parent / "bare")


def test_reports_beside_disease_labels_are_not_taken_for_quality_reports(tmp_path):
    table = pd.DataFrame(
        {"path": [save_film(tmp_path / "a.png")], "label": "tb", "report": "Cough."}
    )
    table.to_csv(tmp_path / "a.csv", index=False)
    assert load_films(tmp_path / "a.csv", FAULTS).table[LABELS_FROM].tolist() == ["simulator"]
    with pytest.raises(KitError, match="no such columns"):
        load_films(tmp_path / "a.csv", FAULTS, labels_from="columns")


def test_a_fault_needs_ten_real_positives_and_a_high_auroc_on_real_films():
    random, labels = np.random.default_rng(0), ["good", "rare", "only_simulated", "middling"]
    targets = (random.random((800, 4)) < 0.15).astype(float)
    targets[:400, 1] = np.arange(400) < 9
    logits = random.normal(size=targets.shape) + 4 * targets
    logits[:400, 2:] -= targets[:400, 2:] * (4, 3)
    sources = ["site"] * 400 + ["simulated_site"] * 400
    table = pd.DataFrame({"path": map(str, range(800)), "source": sources})
    val = Studies.of(table, pd.DataFrame(targets, columns=labels))
    points = fit_fault_points(logits, val, dict.fromkeys(labels, 0.15), 0.999, 0.9)
    assert [point.validated for point in points] == [True, False, False, False]
    sound = calibrated(logits, points, False)[:400][~targets[:400].any(axis=1), 0]
    assert points[0].present_above >= sound.max()


def test_a_threshold_is_precise_on_real_films_however_easy_the_simulated_are():
    targets = np.r_[np.arange(1000) < 50, np.arange(1000) < 500][:, None]
    logits = np.random.default_rng(0).normal(size=(2000, 1)) + 2.2 * targets
    sources = np.repeat(["site", "simulated_site"], 1000)
    table = pd.DataFrame({"path": map(str, range(2000)), "source": sources})
    val = Studies.of(table, pd.DataFrame(targets, columns=["snap"]))
    points = fit_fault_points(logits, val, {"snap": 0.05}, 0.5, 0.9)
    called = calibrated(logits, points, False)[:1000] > points[0].present_above
    assert called.sum() >= 10 and targets[:1000][called].mean() >= 0.8


def test_the_budget_for_false_alarms_holds_in_each_view():
    targets, bedside = np.arange(400)[:, None] % 4 == 0, np.arange(400) < 80
    logits = np.random.default_rng(0).normal(size=(400, 1)) + 4 * targets + 2.5 * bedside[:, None]
    table = pd.DataFrame({"path": map(str, range(400)), "view": np.where(bedside, "AP", "PA")})
    val = Studies.of(table, pd.DataFrame(targets, columns=["tilt"]))
    points = fit_fault_points(logits, val, {"tilt": 0.25}, 0.95, 0.9)
    called = calibrated(logits, points, False) > points[0].present_above
    assert called[bedside[:, None] & ~targets].mean() == pytest.approx(0.05)


@given(st.integers(0, 999), st.floats(0, 0.3))
def test_thresholds_rise_as_far_as_the_budget_needs_and_no_further(seed, share):
    sound, start = np.random.default_rng(seed).random((200, 4)), np.array([0.5, 0.7, 0.9, 1.0])
    raised = within_budget(start, sound, share)
    assert (raised >= start).all() and raised[3] == 1
    assert share - 3 / 200 <= (sound > raised).any(axis=1).mean() <= share + 1e-9


def test_the_shipped_model_finds_a_cut_off_apex_and_points_at_the_top(film):
    checker = QualityChecker()
    assert checker.check(Film(film)).scores["apex_cut_off"] < 0.1
    faults = {fault.name: fault for fault in checker.check(Film(without_top(film))).faults}
    assert "apices" in faults["apex_cut_off"].advice
    assert faults["apex_cut_off"].heat_map.peak()[1] < 0.35


def test_faults_that_call_for_a_repeat_come_first_and_posture_is_excused_in_bed(film):
    checker = QualityChecker()
    points = [p.model_copy(update={"present_above": 0}) for p in checker.manifest.operating_points]
    checker.manifest = checker.manifest.model_copy(update={"operating_points": points})
    for view, notes in (("PA", set()), ("AP", {"scapula_overlap"})):
        repeat = {fault.name: fault.repeat for fault in checker.check(Film(film), view).faults}
        assert list(repeat.values()) == sorted(repeat.values(), reverse=True)
        named = ("scapula_overlap", "little_headroom", "foreign_object", "apex_cut_off")
        assert {name for name in named if not repeat[name]} == {"little_headroom", *notes}


def test_the_shipped_model_finds_a_necklace(film):
    worn = Image.fromarray(film).resize((512, 544))
    plain = QualityChecker().check(Film(np.array(worn)))
    ImageDraw.Draw(worn).arc((170, -130, 350, 130), 0, 180, 255, 4)
    faults = {fault.name: fault for fault in QualityChecker().check(Film(np.array(worn))).faults}
    assert "foreign_object" not in plain.reading.findings
    assert faults["foreign_object"].repeat and faults["foreign_object"].heat_map.peak()[1] < 0.35


@pytest.mark.parametrize("grey", [90, 255])
def test_a_margin_neither_hides_nor_makes_a_cut_off(film, grey):
    checker = QualityChecker()
    for pixels in (film, without_top(film)):
        framed = np.pad(pixels, len(film) // 6, constant_values=grey)
        assert checker.read(Film(framed)).findings == checker.read(Film(pixels)).findings


def test_a_full_size_film_and_its_reduced_copy_score_alike(film):
    reduced = np.array(Image.fromarray(film).resize((256, 272), Image.Resampling.LANCZOS))
    large, small = (QualityChecker().read(Film(pixels)) for pixels in (film, reduced))
    assert np.abs(large.probabilities - small.probabilities).max() < 0.1
    assert large.findings == small.findings


def test_a_folder_gets_advice_and_rates_by_view_and_device(film, tmp_path):
    level = Image.fromarray(film).resize((512, 544))
    turn = cv2.getRotationMatrix2D((256, 272), 9, 1)  # A leaning patient leaves no black corners.
    tilted = cv2.warpAffine(np.array(level), turn, level.size, borderMode=cv2.BORDER_REPLICATE)
    (tmp_path / "in").mkdir()
    for name, pixels, view, maker in (
        ("a", tilted, "PA", "=Acme"),
        ("b", tilted, "AP", "Other"),
        ("c", np.array(level), "PA", "=Acme"),
    ):
        (tmp_path / "in" / name).write_bytes(dicom(pixels, ViewPosition=view, Manufacturer=maker))
    rows = predict("quality", tmp_path / "in", tmp_path / "out.csv", heat_maps=tmp_path / "maps")
    assert rows["findings"].str.contains("clavicle_height").tolist() == [True, True, False]
    assert rows["advice"].str.contains("same height").tolist() == [True, False, False]
    assert (tmp_path / "maps/1_a_clavicle_height.png").is_file()
    rates = pd.read_csv(tmp_path / "out_summary.csv").set_index("group")["clavicle_height"]
    assert rates.to_dict() == {"all": 0.6667, "'=Acme": 0.5, "Other": 1, "AP": 1, "PA": 0.5}


def test_the_shipped_models_real_scores_can_be_reproduced(real_data, tmp_path):
    real_faults([real_data / "nih", real_data / "nih_more"], tmp_path, real_data / "unifesp")
    measured = evaluate("quality", tmp_path)["real"]
    manifest = open_bundle("quality").manifest
    for label in (point.label for point in manifest.operating_points if point.validated):
        recorded = manifest.evaluations[0]["real"]["labels"][label]["auroc"]["value"]
        assert measured["labels"][label]["auroc"]["value"] == pytest.approx(recorded, abs=0.005)
