import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax

from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.scoring.calibration import (
    fit_operating_points,
    patient_thresholds,
    stated_prevalence,
    thresholds,
)
from kit.serving.classifier import Classifier
from kit.serving.decisions import OperatingPoint, calibrated, decide


def val(targets, multiclass=False, source="one"):
    table = pd.DataFrame({"path": np.arange(len(targets)).astype(str), "source": source})
    return Studies.of(table, pd.DataFrame(targets).rename(columns=str), multiclass)


def fit(logits, studies, prevalence="data"):
    return fit_operating_points(
        logits, studies, stated_prevalence(prevalence, studies, studies), 0.95, 0.9
    )


def test_softmax_calibration_undoes_class_weights_and_overconfidence():
    random = np.random.default_rng(0)
    true_logits = random.normal(size=(3000, 3)) + np.log([0.8, 0.15, 0.05])
    targets = random.multinomial(1, softmax(true_logits, axis=1))
    inflated = 3 * (true_logits - np.log([0.8, 0.15, 0.05]))
    ours = calibrated(inflated, fit(inflated, val(targets, True)), True)
    assert np.abs(ours - softmax(true_logits, axis=1)).mean() < 0.01


def test_sigmoid_calibration_moves_to_a_stated_prevalence_by_bayes_rule():
    random = np.random.default_rng(0)
    targets = (random.random((3000, 1)) < 0.3).astype(float)
    scores = random.normal(size=targets.shape) + 2 * targets  # Its likelihood ratio is e^(2x - 2).
    targets[:300] = np.nan
    ours = calibrated(scores, fit(scores, val(targets), "0=0.02"), False)
    assert np.abs(ours - expit(2 * scores - 2 + logit(0.02))).mean() < 0.005


@given(st.integers(0, 10_000), st.floats(0.5, 1), st.floats(0.5, 1))
def test_thresholds_are_the_tightest_that_keep_their_promise(seed, specificity, sensitivity):
    random = np.random.default_rng(seed)
    targets, scores = np.r_[0, 1, random.integers(2, size=60)], random.random(62).round(2)
    above, below = thresholds(targets, scores, specificity, sensitivity).values()
    negatives, positives = scores[targets == 0], scores[targets == 1]
    assert (negatives <= above).mean() >= specificity - 1e-9 > (negatives < above).mean() - 1e-9
    assert (positives >= below).mean() >= sensitivity - 1e-9 > (positives > below).mean() - 1e-9


def test_validation_needs_ten_positives_and_an_auroc_above_chance():
    rows = np.arange(200)
    targets = np.c_[rows < 10, rows < 9, rows % 2]
    logits = np.c_[targets[:, :2], rows % 3]
    assert [point.validated for point in fit(logits, val(targets))] == [True, False, False]


def test_a_label_that_ranks_well_but_is_hardly_ever_called_is_not_validated():
    targets = np.r_[np.ones(30), np.zeros(170)][:, None]
    (point,) = fit(np.r_[np.full(30, 1), np.full(20, 2), np.zeros(150)][:, None], val(targets))
    assert not point.validated and "finds 0% of val's cases" in point.not_validated_because


def test_a_call_is_stated_only_where_val_bears_it_out():
    random = np.random.default_rng(0)
    targets = (random.random((2000, 2)) < 0.1).astype(float)
    logits = random.normal(size=targets.shape) + targets * (3, 0.3)
    strong, weak = points = fit(logits, val(targets), "0=0.1,1=0.6")
    stated = calibrated(logits, points, False)[:, 0] > strong.stated_above
    assert strong.stated_above == 0.5 and targets[stated, 0].mean() > 0.7
    assert weak.stated_above == 1


def test_classes_can_be_taken_as_equally_common_or_half_way_there():
    studies = val(np.eye(2).repeat([90, 10], axis=0), multiclass=True)
    rates = [stated_prevalence(how, studies, studies)["1"] for how in ("data", "tempered", "equal")]
    assert rates == pytest.approx([0.1, 0.25, 0.5])


def test_a_class_from_a_source_without_negatives_is_not_validated():
    targets = np.eye(3).repeat(20, axis=0)
    points = fit(targets * 5, val(targets, True, ["mixed"] * 40 + ["alone"] * 20))
    assert [point.validated for point in points] == [True, True, False]
    assert "source" in points[2].not_validated_because


def point(label="x", validated=True, **limits):
    return OperatingPoint(
        label=label, scale=1, bias=0, prevalence=0.1, validated=validated, **limits
    )


def test_calls():
    usual = point(present_above=0.6, absent_below=0.2)
    crossed = point(present_above=0.2, absent_below=0.6)
    unproven = point(validated=False, present_above=0.6, absent_below=0.2)
    said = decide(np.array([0.7, 0.4, 0.1, 0.4, 0.9]), [usual] * 3 + [crossed, unproven], False)
    assert said == ["present", "indeterminate", "absent", "present", "not validated"]


def test_a_softmax_calls_its_top_class_but_never_normal():
    points = [point("normal"), point("effusion")]
    assert decide(np.array([0.4, 0.6]), points, True) == ["", "present"]
    assert decide(np.array([0.6, 0.4]), points, True) == ["", ""]


@pytest.mark.parametrize("setting", ["0=1.5", "cat=0.1", "0.3", "0=0.7,1=0.6"])
def test_an_impossible_prevalence_is_refused(setting):
    studies = val(np.eye(3), True)
    with pytest.raises(KitError, match="prevalence"):
        stated_prevalence(setting, studies, studies)


def test_the_goals_hold_for_a_bare_image_and_for_each_kind_of_patient_data():
    """With the shipped vit14's patient graph, on a `val` where history goes with disease."""
    classifier, random, count = Classifier("vit14"), np.random.default_rng(0), 300
    history = random.choice(["", "normal", "effusion|mass", "nodule"], count)
    targets = random.random((count, 14)) < np.where(history == "", 0.1, 0.3)[:, None]
    facts = {"sex": random.choice(["M", "F"], count), "age": random.integers(20, 90, count)}
    val = Studies.of(
        pd.DataFrame({"path": list(map(str, range(count))), "history": history, **facts}),
        pd.DataFrame(targets, columns=classifier.labels),
    )
    logits = (2 * targets + random.normal(size=targets.shape)).astype(np.float32)
    points = fit_operating_points(logits, val, dict.fromkeys(val.labels, 0.1), 0.95, 0.9)
    details = patient_thresholds(points, logits, classifier.bundle.graph("patient"), val, 0.95, 0.9)

    def worst_rates(details, **changes):
        update = {"operating_points": points, "details": details}
        classifier.manifest = classifier.manifest.model_copy(update=update)
        patients = (patient._replace(**changes) for patient in val.patient_data())
        calls = np.array(
            [classifier.decide(*film)[1] for film in zip(logits, patients, strict=True)]
        )
        alarms, misses = (calls == "present") & ~targets, (calls == "absent") & targets
        return 1 - max(alarms.sum(0) / (~targets).sum(0)), 1 - max(misses.sum(0) / targets.sum(0))

    bare = {"sex": "", "age": None, "history": ""}
    # The last is a kind of data that `val` does not have.
    for changes in ({}, {"history": ""}, {"sex": "", "history": ""}, bare, {"view": "AP"}):
        specificity, sensitivity = worst_rates(details, **changes)
        assert 0.95 - 1e-9 <= specificity < 0.98 and 0.9 - 1e-9 <= sensitivity < 0.96
    assert worst_rates({})[0] < 0.94  # An older bundle keeps its one pair of thresholds.
