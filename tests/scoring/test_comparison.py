"""Two models or tables on the same films."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from kit.datasets.loading import load_studies
from kit.datasets.scan import count_unreadable
from kit.errors import KitError
from kit.evaluate import evaluate
from kit.scoring.metrics import bootstrap_weights
from kit.text.labeller import Labeller
from tests.conftest import save_film


@pytest.fixture
def tables(tmp_path):
    """Sixty films, which need not exist, of thirty patients; a good tool and a poor one."""
    random = np.random.default_rng(0)
    y = random.integers(2, size=(60, 2))
    paths = [f"p{n // 2}/{n % 2}.png" for n in range(60)]
    data = pd.DataFrame({"path": paths, "patient_id": np.arange(60) // 2 + 1})
    data.assign(effusion=y[:, 0], mass=y[:, 1]).to_csv(tmp_path / "data.csv", index=False)
    good, poor = (y + random.normal(0, noise, y.shape) for noise in (0.4, 3))
    ours = pd.DataFrame({"path": paths, "p_effusion": good[:, 0], "p_mass": good[:, 1]})
    ours.to_csv(tmp_path / "ours.csv", index=False)
    theirs = {"Path": [f"C:\\films\\{p}" for p in paths], "Pleural Effusion": poor[:, 0]}
    theirs = pd.DataFrame(theirs | {"Mass score": poor[:, 1], "Hernia": 0.5})[2:][::-1]
    theirs.to_csv(tmp_path / "<b>.csv", index=False, sep=";", decimal=",")
    return y[2:], good[2:], poor[2:]


def test_paired_differences_agree_with_scikit_learn(tables, tmp_path):
    y, good, poor = tables
    sides, data, out = (tmp_path / "ours.csv", tmp_path / "<b>.csv"), tmp_path / "data.csv", "out"
    for _ in range(2):
        metrics = evaluate(sides[0], data, tmp_path / out, against=sides[1])
    assert metrics["data"]["left_out"] == {"B has no result for it": 2}
    assert metrics["data"]["films_fitted_to"] == "unknown"
    scores = metrics["scores"]
    assert scores["B"]["macro_auroc"]["value"] == pytest.approx(roc_auc_score(y, poor), abs=1e-5)
    draws = [
        np.subtract(*(roc_auc_score(y[:, 1], p[:, 1], sample_weight=w) for p in (good, poor)))
        for w in bootstrap_weights(np.arange(58) // 2)
    ]
    expected = draws[0], *np.percentile(draws[1:], [2.5, 97.5])
    assert list(scores["difference"]["auroc/mass"].values()) == pytest.approx(expected, abs=1e-4)
    assert "&lt;b&gt;.csv" in (tmp_path / out / "report.html").read_text()
    same = evaluate(sides[0], data, against=sides[0])["scores"]["difference"]["macro_auroc"]
    assert same == {"value": 0, "low": 0, "high": 0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,p_edema\np0/0.png,0.5", "share no label"),
        ("path,p_mass\np0/0.png,high", "row 2: p_mass is 'high'"),
        ("path,p_mass\nelse.png,0.5", "no film of the data"),
        ("path,p_mass\np0/0.png,0.5\np0/0.png,0.6", "row 3"),
    ],
)
def test_a_table_that_cannot_be_compared_is_refused(tables, tmp_path, text, cause):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(KitError, match=cause):
        evaluate(tmp_path / "ours.csv", tmp_path / "data.csv", against=tmp_path / "bad.csv")


def test_reports_are_compared_by_the_findings_that_they_state(tables, tmp_path):
    data = pd.read_csv(tmp_path / "data.csv")
    said = np.arange(60) % 3 > 0
    for name, calls in (("a.csv", data["effusion"] == 1), ("b.csv", said)):
        texts = np.where(calls, "Left pleural effusion.", "No effusion.")
        data[["path"]].assign(report=texts).to_csv(tmp_path / name, index=False)
    metrics = evaluate(tmp_path / "a.csv", tmp_path / "data.csv", against=tmp_path / "b.csv")
    found = metrics["scores"]["difference"]["f1/effusion"]["value"]
    assert found == pytest.approx(1 - f1_score(data["effusion"], said), abs=1e-5)


def test_reports_are_labelled_once_however_often_the_data_is_loaded(tmp_path, monkeypatch):
    texts, read, values = (
        ["A small left effusion.", "No effusion is seen.", ""],
        [],
        Labeller.values,
    )
    monkeypatch.setattr(Labeller, "values", lambda one, t: read.append(t) or values(one, t))
    paths = [save_film(tmp_path / f"{at}.png", at) for at in range(4)]
    pd.DataFrame({"path": paths, "report": [*texts, texts[0]]}).to_csv(tmp_path / "reports.csv")
    for _ in range(3):
        targets = load_studies(tmp_path / "reports.csv").targets
        np.testing.assert_array_equal(targets["effusion"], [1, 0, np.nan, 1])
        targets.loc[:] = 0
    assert read == texts


def test_a_model_equals_its_own_predictions_which_are_never_labels(tmp_path):
    for n in range(6):
        save_film(tmp_path / f"{n}.png", n, ["effusion"] * (n % 2))
    (tmp_path / "6.png").touch()
    rows = "".join(f"{n}.png,{y}\n" for n, y in enumerate([0, 1, 0, 1, 0, -1, 1]))
    (data := tmp_path / "data.csv").write_text(f"path,effusion\n{rows}")
    evaluate("chexnet", data, tmp_path / "alone")
    table = pd.read_csv(tmp_path / "alone/predictions.csv", dtype=str, keep_default_na=False)
    assert table["y_effusion"].tolist() == ["0", "1", "0", "1", "0", "", "1"]
    assert set(table["y_mass"]) == {""}
    for kept in (table, table[["path", "p_effusion", "y_effusion"]]):
        kept.to_csv(tmp_path / "copy.csv", index=False)
        with pytest.raises(KitError, match="needs a column"):
            load_studies(tmp_path / "copy.csv")
    for _ in range(2):
        metrics = evaluate("chexnet", data, tmp_path / "both", against=tmp_path / "copy.csv")
    assert count_unreadable(metrics["data"]["left_out"]) == 1
    assert metrics["scores"]["difference"]["auroc/effusion"] == {"value": 0, "low": 0, "high": 0}
    assert (tmp_path / "both/a/report.html").exists()
