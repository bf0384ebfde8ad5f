"""The commands as users type them, on a model trained from two class folders."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn import metrics as reference

from kit.calibrate import calibrate
from kit.errors import KitError
from kit.evaluate import evaluate
from kit.predict import predict
from kit.serving.bundle import open_bundle
from tests.conftest import ROOT, command, phantom, save_film
from tests.imaging.dicom_files import dicom


def class_folders(folder, first_seed, count):
    for seed in range(first_seed, first_seed + count):
        save_film(folder / f"NORMAL/{seed}.png", seed)
        save_film(folder / f"Big Heart/{seed}.png", seed + 1000, ["cardiomegaly"])
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    class_folders(home / "films", 0, 30)
    result = command("train", "vit8", "--data", "films", "--preset", "tiny", cwd=home)
    assert result.returncode == 0, result.stderr
    assert "without patient ids" in result.stderr
    return home / result.stdout.splitlines()[0]


@pytest.fixture(scope="module")
def new_films(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("new") / "clinic", 100, 15)


def test_tiny_learns_two_classes_and_evaluate_agrees_with_scikit_learn(run, new_films, tmp_path):
    result = command("evaluate", run, "--data", new_films, "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    table = pd.read_csv(tmp_path / "predictions.csv")
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    targets, scores = table["path"].str.contains("Big Heart"), table["p_big_heart"]
    assert (metrics["data"]["films"], metrics["data"]["split"]) == (30, "all")
    assert metrics["accuracy"]["value"] > 0.9
    assert metrics["labels"]["big_heart"]["auroc"]["value"] == pytest.approx(
        reference.roc_auc_score(targets, scores), abs=1e-3
    )
    assert metrics["confusion_matrix"] == reference.confusion_matrix(targets, scores > 0.5).tolist()
    page = (tmp_path / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}


def test_scoring_the_films_that_a_run_was_fitted_to_says_so(run, tmp_path):
    metrics = evaluate(run, run.parents[1] / "films", tmp_path)
    assert (metrics["data"]["films"], metrics["data"]["films_fitted_to"]) == (60, 48)
    assert "scores are too high" in (tmp_path / "report.html").read_text()


def test_predict_writes_a_row_for_every_file(run, tmp_path):
    save_film(tmp_path / "=good.png")
    (tmp_path / "broken.png").write_bytes((tmp_path / "=good.png").read_bytes()[:999])
    (tmp_path / "side").write_bytes(dicom(phantom(), ViewPosition="LL"))
    for _ in range(2):  # The second time, the first one's results are in the folder.
        extras = "--features", "f.npy", "--heat-maps", "maps"
        assert command("predict", run, ".", "--out", "f.csv", *extras, cwd=tmp_path).returncode == 1
    table = pd.read_csv(tmp_path / "f.csv")
    assert list(table) == ["path", "status", "p_normal", "p_big_heart", "findings", "cautions"]
    assert table["path"].tolist() == ["./=good.png", "./broken.png", "./side"]
    assert table["status"].tolist() == [
        "ok",
        "refused: truncated or damaged PNG",
        "skipped: lateral view",
    ]
    assert table["p_normal"].notna().tolist() == [True, False, False]
    assert np.isnan(np.load(tmp_path / "f.npy")).any(axis=1).tolist() == [False, True, True]
    assert [Image.open(path).size for path in (tmp_path / "maps").iterdir()] == [(256, 256)]


def test_predict_reads_a_table_and_will_not_overwrite_it(run, new_films, tmp_path):
    table = tmp_path / "list.csv"
    table.write_text(f"Path\n{new_films}/NORMAL/100.png\ngone.png\n")
    assert predict(run, table)["status"].tolist() == ["ok", "refused: no such file"]
    with pytest.raises(KitError, match="is an input"):
        predict(run, table, out=table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("predict", "vit9", ".", "--out", "f.csv"), "vit9 is not a bundle"),
        (("predict", "vit8", ".", "--out", "f.csv"), "no files"),
        (("train", "vit9"), "no system is named 'vit9'"),
        (("audit", "gone", "--out", "out"), "no such folder"),
    ],
)
def test_when_nothing_can_be_done_the_status_is_two(arguments, message, tmp_path):
    result = command(*arguments, cwd=tmp_path)
    assert result.returncode == 2 and message in result.stderr
    assert "Traceback" not in result.stderr and not list(tmp_path.iterdir())


def test_nothing_but_training_imports_tensorflow_or_keras(run, new_films):
    script = f"""
import importlib, pkgutil, sys
for name in ("imaging", "datasets", "scoring", "serving", "text"):
    for module in pkgutil.walk_packages([f"kit/{{name}}"], f"kit.{{name}}."):
        importlib.import_module(module.name)
import kit.audit, kit.calibrate, kit.evaluate, kit.label, kit.predict, kit.probe
kit.predict.predict({str(run)!r}, {str(new_films)!r})
print(sorted({{"tensorflow", "keras", "jax"}} & set(sys.modules)))
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT
    )
    assert result.stdout.strip() == "[]", result.stderr


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("classifier.tflite", lambda content: content[:-1], "damaged: classifier.tflite"),
        ("bundle.json", lambda content: content[:99], "damaged: cannot read bundle.json"),
        ("bundle.json", lambda c: c.replace(b'_version": 2', b'_version": 99'), "has format 99"),
    ],
)
def test_a_damaged_or_newer_bundle_is_refused(run, new_films, tmp_path, name, damage, message):
    file = shutil.copytree(run / "bundle", tmp_path / "bundle") / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(KitError, match=message):
        predict(file.parent, new_films)


def test_calibrate_refits_to_a_site_and_keeps_the_model(run, new_films, tmp_path):
    arguments = "--data", new_films, "--prevalence", "Big Heart=0.01", "--out", tmp_path / "site"
    assert command("calibrate", run, *arguments).returncode == 0
    before, after = open_bundle(run).manifest, open_bundle(tmp_path / "site").manifest
    assert after.checksums["classifier.tflite"] == before.checksums["classifier.tflite"]
    assert [point.prevalence for point in after.operating_points] == pytest.approx([0.99, 0.01])
    assert (before.operating_points[1].validated, after.operating_points[1].validated) == (
        False,
        True,
    )
    with pytest.raises(KitError, match="--overwrite"):
        calibrate(run, new_films, tmp_path / "site")


def test_a_recorded_evaluation_goes_into_the_card_as_text(run, new_films, tmp_path):
    bundle = shutil.copytree(run / "bundle", tmp_path / "bundle")
    rows = [f"{file},{file.parent.name},<script>x" for file in new_films.glob("*/*.png")]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,source", *rows]))
    evaluate(bundle, tmp_path / "t.csv", tmp_path, record=True)
    for text in ((bundle / "card.md").read_text(), (tmp_path / "report.html").read_text()):
        assert "&lt;script&gt;x" in text and "<script>" not in text


def test_the_commands_are_listed_without_importing_them():
    line = [sys.executable, "-X", "importtime", "-m", "kit"]
    result = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, check=True)
    listed = re.findall(r"^python -m kit\.(\w+) +\w", result.stdout, re.MULTILINE)
    assert {"app", "predict", "read", "train", "label"} <= set(listed) and "cli" not in listed
    assert "numpy" not in result.stderr and "typer" not in result.stderr
