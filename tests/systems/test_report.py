"""The report system, trained on synthetic phantoms with synthetic reports."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from kit.datasets.inputs import Input
from kit.datasets.pairing import whole_studies
from kit.errors import KitError
from kit.evaluate import evaluate
from kit.models import load_model
from kit.predict import predict
from kit.serving.bundle import ENCODER_FOLDER, open_bundle, write_bundle
from kit.serving.classifier import Classifier
from kit.serving.report import Reporter, decoder_inputs, stacked
from kit.serving.study import encode_study
from kit.systems.report.evaluate import study_features
from kit.systems.report.train import ReportRun
from kit.text.labeller import nih_labeller
from kit.train import train
from tests.conftest import command, phantom, save_film
from tests.imaging.dicom_files import dicom


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train("report", preset="tiny", out=tmp_path_factory.mktemp("report"))


def test_the_neighbours_of_a_run_are_those_of_a_later_evaluation(tmp_path, monkeypatch):
    encoded, forward = [], Classifier.forward_main
    monkeypatch.setattr(Classifier, "forward_main", lambda m, x: encoded.append(m) or forward(m, x))
    run = ReportRun(preset="tiny", changes={"phantoms": 40}, out=tmp_path)
    run.begin(overwrite=False)
    run.reach("decoder")
    films = whole_studies(run.listed.in_split("train"))[1]
    encoded.clear()
    kept = study_features(run.encoder, films, run.encoded)
    assert not encoded
    np.testing.assert_array_equal(kept, study_features(run.encoder, films))
    assert len(encoded) == len(films) > 10


def test_it_learns_and_is_scored_beside_the_baselines(run):
    assert run.history["val_loss"].iloc[-1] < 0.7 * run.history["val_loss"].iloc[0]
    writers, grounding = run.metrics["writers"], run.metrics["grounding"]
    assert set(writers) == {
        "grounded",
        "ungrounded",
        "shuffled_images",
        "constant",
        "nearest_neighbour",
    }
    assert writers["constant"]["distinct_reports"] == 1 < writers["ungrounded"]["distinct_reports"]
    assert grounding["differ_from_the_calls"] == grounding["with_unseen_claims"] == 0
    assert grounding["fixed_sentences"] < grounding["sentences"]
    assert (run.folder / "exploration.png").stat().st_size
    for name in ("report.html", "bundle/card.md"):
        assert "label-matched" in (run.folder / name).read_text()


def test_the_served_graphs_agree_with_the_keras_model(run, tmp_path):
    reporter = Reporter(run.folder)
    study = encode_study(reporter.encoder, [Input(str(save_film(tmp_path / "a.png")))])
    tokens, model = np.array([[1, 5, 4, 6]], np.int32), load_model(run.folder)
    inputs = stacked([decoder_inputs(study, reporter.encoder)], reporter.manifest.details["inputs"])
    expected, state = (
        model.predict_on_batch(inputs | {"tokens": tokens})["logits"],
        reporter.start([study]),
    )
    for position in range(4):
        logits, changed = reporter.step(tokens[:, position], state)
        state |= changed
        np.testing.assert_allclose(logits[0, 4:], expected[0, position, 4:], atol=1e-3)


def test_a_studys_films_share_one_report_and_its_lateral_is_the_second_image(run, tmp_path):
    for name, seed, study, view in (
        ("a", 0, "1.1", "PA"),
        ("b", 1, "1.2", "PA"),
        ("c", 2, "1.1", "LL"),
        ("d", 3, "1.1", "AP"),
    ):
        (tmp_path / name).write_bytes(
            dicom(phantom(seed), StudyInstanceUID=study, ViewPosition=view)
        )
    result = command("predict", run.folder, tmp_path, "--out", tmp_path / "out.csv")
    assert result.returncode == 0, result.stderr
    table = pd.read_csv(tmp_path / "out.csv", keep_default_na=False)
    assert table["status"].tolist() == ["ok", "ok", "skipped: lateral view", "ok"]
    assert table["report"][0] == table["report"][3]
    for row in table.query("status == 'ok'").itertuples():
        said, called = nih_labeller().values(row.report), row.findings.split("|")
        assert {name for name in said if said[name]} <= set(called)
        assert {name for name in said if said[name] == -1} <= set(row.possible.split("|"))
        assert any(said.values()) == any(called)
    encoder, inputs = Reporter(run.folder).encoder, [Input(str(tmp_path / name)) for name in "adc"]
    lateral = encoder.read(
        encode_study(encoder, [Input(str(save_film(tmp_path / "c.png", 2)))]).frontals[0].film
    )
    np.testing.assert_allclose(encode_study(encoder, inputs).second.features, lateral.features)


def test_free_text_has_to_be_asked_for(run):
    film = run.folder / "phantoms/phantom_0000.png"
    assert predict(run.folder, film)["report"][0].startswith("Findings: ")
    assert "Findings" not in predict(run.folder, film, ungrounded=True, beam=1)["report"][0]
    with pytest.raises(KitError, match="width is 0"):
        predict(run.folder, film, beam=0)
    with pytest.raises(KitError, match="chexnet has no option --beam"):
        predict("chexnet", film, beam=3)


def test_it_refuses_another_encoder_and_falls_back_on_the_shipped_one(run, tmp_path):
    film, bundle = run.folder / "phantoms/phantom_0000.png", open_bundle(run.folder)
    with pytest.raises(KitError, match="trained on another chexnet"):
        predict(run.folder, film, encoder="vit8")
    files = {
        n: content for n, content in bundle.files().items() if not n.startswith(ENCODER_FOLDER)
    }
    write_bundle(tmp_path / "alone", bundle.manifest, files)
    pd.testing.assert_frame_equal(predict(tmp_path / "alone", film), predict(run.folder, film))


def test_the_papers_decoder_trains_on_a_table_of_films_own_reports(tmp_path):
    rows = [
        (
            save_film(tmp_path / f"{n}.png", n).name,
            f"FINDINGS: No mass for Name{'abcdefghijklmn'[n]}.",
        )
        for n in range(14)
    ]
    rows[0] = (rows[0][0], "IMPRESSION: No mass.")
    pd.DataFrame(rows, columns=["path", "report"]).to_csv(tmp_path / "own.csv", index=False)
    changes = {"width": 8, "embedding_width": 8, "epochs": 1, "max_length": 8}
    result = train("report", tmp_path / "own.csv", "paper", changes, tmp_path / "run")
    assert (
        pd.read_csv(result.folder / "split.csv")["left_out"][0]
        == "its report has no Findings section"
    )
    words = json.loads((result.folder / "bundle/vocabulary.json").read_text())
    assert (
        sorted(words[4:]) == [".", "for", "mass", "no"]
        and not result.metrics["data"]["matched_with"]
    )


def test_another_tools_reports_are_scored_without_the_films(tmp_path):
    references = {
        "a.png": "Mass is seen here.",
        "b.png": "No mass is seen.",
        "c.png": "Edema is seen.",
    }
    pd.DataFrame(references.items(), columns=["path", "report"]).to_csv(tmp_path / "true.csv")
    shutil.copy(tmp_path / "true.csv", tmp_path / "theirs.csv")
    figures = evaluate(tmp_path / "theirs.csv", tmp_path / "true.csv", tmp_path / "out")
    scores = figures["writers"]
    assert scores["table"]["bleu_4"] == scores["table"]["clinical_micro_f1"]["value"] == 1
    assert scores["shuffled_images"]["clinical_micro_f1"]["value"] == 0


def test_drafts_are_scored_against_labels_alone(run, tmp_path):
    result = command("evaluate", run.folder, "--data", run.folder / "phantoms", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert "writers" not in metrics and metrics["agreement"]["statements_a_film"]["of"] > 0
    for text in (result.stdout, (tmp_path / "report.html").read_text()):
        assert "Denials that they contradict" in text


def test_films_without_reports_are_told_about_matching(run):
    with pytest.raises(KitError, match="add --reports"):
        train("report", run.folder / "phantoms", "tiny")
