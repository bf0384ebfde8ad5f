"""Radiologists beside the model, and what a call is said to be worth."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score, roc_curve

from kit.evaluate import evaluate
from kit.imaging.preprocess import Region
from kit.scoring.metrics import sensitivity_at
from kit.serving.bundle import open_bundle
from kit.serving.findings import list_findings
from kit.serving.predictor import Reading
from tests.conftest import save_film


@given(st.integers(0, 999), st.floats(0, 1))
def test_sensitivity_at_a_specificity_is_read_off_scikit_learns_curve(seed, specificity):
    random = np.random.default_rng(seed)
    truth, scores = np.r_[0, 1, random.integers(2, size=40)], random.random(42).round(1)
    weights = random.integers(1, 4, size=(1, 42))
    alarms, hits, _ = roc_curve(truth, scores, sample_weight=weights[0], drop_intermediate=False)
    ours = sensitivity_at(truth, scores, np.array([specificity]), weights)
    assert ours[0] == pytest.approx(hits[alarms <= 1 - specificity + 1e-6].max())


def test_each_reader_stands_beside_the_model(tmp_path):
    random, names = np.random.default_rng(0), [f"{n}.png" for n in range(26)]
    ill = np.arange(26) < 12
    for number, name in enumerate(names):
        save_film(tmp_path / name, number, ["effusion"] * int(ill[number]))
    calls = {reader: ill ^ (np.arange(26) % 9 == at) for at, reader in enumerate("abc")}
    calls["d"] = ill ^ (random.random(26) < 0.25)
    truth = pd.DataFrame({"path": names, "effusion": ill * 1, "abnormal": ill * 1})
    truth.to_csv(tmp_path / "truth.csv", index=False)
    rows = [truth.assign(reader_id=n, effusion=c * 1, abnormal=c * 1) for n, c in calls.items()]
    pd.concat(rows).iloc[:-1].to_csv(tmp_path / "readers.csv", index=False)

    metrics = evaluate("screen", tmp_path / "truth.csv", tmp_path / "out")
    table, readers = pd.read_csv(tmp_path / "out/predictions.csv"), metrics["readers"]["by_reader"]
    assert [reader["set_the_truth"] for reader in readers.values()] == [True, True, True, False]
    own, read = readers["d"]["labels"]["effusion"], slice(-1)
    false_alarms = calls["d"][read][~ill[read]].mean()
    alarms, hits, _ = roc_curve(ill[read], table["p_effusion"][read], drop_intermediate=False)
    expected = calls["d"][ill].mean(), 1 - false_alarms, hits[alarms <= false_alarms + 1e-6].max()
    assert [rate["value"] for rate in own.values()] == pytest.approx(expected, abs=1e-4)
    area = roc_auc_score(ill, table["abnormality"])
    assert metrics["abnormality"]["auroc"]["value"] == pytest.approx(area, abs=1e-4)
    assert "Beside the radiologists" in (tmp_path / "out/report.html").read_text()
    assert (tmp_path / "out/readers.png").stat().st_size


def finding(call, probability, positives, negatives, possible=(0, 0)):
    manifest = open_bundle("chexnet").manifest
    point = manifest.operating_points[0].model_copy(update={"prevalence": 0.1, "stated_above": 0.5})
    kinds, calls = ("positives", "negatives"), ("present", "indeterminate", "absent")
    counts = dict(zip(kinds, (dict(zip(calls, c)) for c in (positives, negatives))))  # noqa: B905
    counts["possible"] = dict(zip(kinds, possible, strict=True))
    changes = {"operating_points": [point], "evaluations": [{"thresholds": {point.label: counts}}]}
    reading = Reading([point.label], np.zeros(1), np.array([probability]), [call], [], Region())
    return list_findings(reading, manifest.model_copy(update=changes))[0]


def test_a_predictive_value_is_that_of_the_grade_and_has_an_interval():
    counts = (20, 11, 0), (30, 70, 200), (8, 27)
    stated, possible, absent = (
        finding(call, chance, *counts)
        for call, chance in (("present", 0.6), ("present", 0.4), ("absent", 0.01))
    )
    wilson = binomtest(20, 31).proportion_ci(method="wilson")
    assert stated.sensitivity == pytest.approx((20 / 31, *wilson), abs=1e-4)
    for found, hits, alarms in ((stated, 12, 3), (possible, 8, 27)):
        right, wrong = 0.1 * hits / 31, 0.9 * alarms / 300
        assert found.predictive_value.value == pytest.approx(right / (right + wrong))
    assert possible.grade == "possible" and absent.predictive_value.low < 0.99


def test_too_few_cases_give_no_rate():
    assert finding("present", 0.6, (9, 0, 0), (30, 70, 200))[4:6] == (None, None)
    assert finding("present", 0.6, (5, 20, 5), (1, 70, 200)).predictive_value is None
