import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from kit.scoring import metrics
from kit.scoring.metrics import bootstrap_weights, estimate
from kit.scoring.summary import CURVE_POINTS, compact_curve


@given(st.integers(0, 10_000))
def test_metrics_match_scikit_learn_with_ties_weights_and_unknowns(seed):
    random = np.random.default_rng(seed)
    targets = np.r_[0, 1, random.choice([0, 1, np.nan], 40)]
    scores = np.r_[0.9, 0.9, random.random(40).round(1)]
    weights = np.r_[1, 1, random.integers(4, size=40)].astype(float)[None]
    known = ~np.isnan(targets)

    def expected(function, values, **options):
        return pytest.approx(
            function(targets[known], values[known], sample_weight=weights[0, known], **options)
        )

    assert metrics.auroc(targets, scores, weights)[0] == expected(reference.roc_auc_score, scores)
    assert metrics.average_precision(targets, scores, weights)[0] == expected(
        reference.average_precision_score, scores
    )
    called = scores > 0.5
    rates = metrics.rates(targets, called, weights)
    assert rates["sensitivity"][0] == expected(reference.recall_score, called)
    assert rates["specificity"][0] == expected(reference.recall_score, called, pos_label=0)
    assert rates["ppv"][0] == expected(reference.precision_score, called)
    assert rates["f1"][0] == expected(reference.f1_score, called)


@given(st.integers(0, 10_000))
def test_each_draw_of_a_rare_finding_matches_scikit_learn(seed):
    random = np.random.default_rng(seed)
    targets, scores = np.r_[1.0, 0, random.random(80) < 0.1], random.random(82).round(2)
    weights = np.c_[np.ones((2, 2)), random.integers(3, size=(2, 80))]
    best = metrics.sensitivity_at(targets, scores, np.array([0.8, 0.8]), weights)
    for at, own in enumerate(weights):
        area = reference.roc_auc_score(targets, scores, sample_weight=own)
        assert metrics.auroc(targets, scores, weights)[at] == pytest.approx(area)
        alarms, hits, _ = reference.roc_curve(
            targets, scores, sample_weight=own, drop_intermediate=False
        )
        assert best[at] == pytest.approx(hits[alarms <= 0.2 + 1e-6].max())


def test_auroc_without_negatives_is_not_a_number():
    assert np.isnan(metrics.auroc(np.ones(3), np.arange(3.0))[0])


def test_calibration_error_on_a_worked_example():
    targets, probabilities = np.array([1, 0, 0, 0.0]), np.array([0.85, 0.85, 0.15, 0.15])
    plain = metrics.calibration_error(targets, probabilities, np.ones((1, 4)))
    assert plain[0] == pytest.approx(0.5 * 0.35 + 0.5 * 0.15)
    # At a prevalence of 0.1 the films weigh 0.1, 0.3, 0.3 and 0.3.
    weights = metrics.prevalence_weights(targets, 0.1)[None]
    rare = metrics.calibration_error(targets, probabilities, weights)
    assert rare[0] == pytest.approx(0.4 * (0.85 - 0.25) + 0.6 * 0.15)


def test_intervals_count_patients_and_not_films():
    values = np.random.default_rng(0).normal(size=100).repeat(10)
    weights = bootstrap_weights(np.arange(100).repeat(10))
    interval = estimate(weights @ values / weights.sum(axis=1))
    textbook = 2 * 1.96 * values.std() / np.sqrt(100)
    assert interval["high"] - interval["low"] == pytest.approx(textbook, rel=0.1)
    assert interval["value"] == pytest.approx(values.mean(), abs=1e-4)


@given(st.integers(0, 10_000))
def test_a_stored_curve_lies_on_scikit_learns_and_keeps_its_area(seed):
    random = np.random.default_rng(seed)
    targets = random.choice([0, 1, np.nan], 600, p=[0.7, 0.2, 0.1])
    scores, known = random.normal(np.nan_to_num(targets)), ~np.isnan(targets)
    curve = compact_curve(targets, scores)
    ours = np.c_[curve["false_positive_rate"], curve["sensitivity"]]
    x, y, _ = reference.roc_curve(targets[known], scores[known], drop_intermediate=False)
    assert len(ours) <= CURVE_POINTS and ours[-1].tolist() == [1, 1]
    assert np.abs(ours[:, None] - np.c_[x, y]).max(axis=2).min(axis=1).max() < 1e-3
    assert reference.auc(*ours.T) == pytest.approx(reference.auc(x, y), abs=0.01)
    assert compact_curve(np.zeros(3), np.arange(3.0)) == {}
