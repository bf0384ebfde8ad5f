"""How well written reports match the references, beside writers that ignore the film."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from kit.datasets.report_labels import truth_from_reports
from kit.scoring import metrics
from kit.scoring.intervals import estimate
from kit.scoring.summary import Figures, labels_to_average
from kit.scoring.text_metrics import grams, overlap, tokens
from kit.text.labeller import PRESENT
from kit.text.sections import FINDINGS, section

_NEIGHBOUR_BATCH = 256


def compare_writers(
    references: Sequence[str], writers: Mapping[str, Sequence[str]], weights: np.ndarray
) -> Figures:
    """Clinical scores count what the labeller reads as present, in both texts."""
    truth = _present(references)
    averaged = labels_to_average(truth.to_numpy()) & truth.any().to_numpy()
    words = list(map(tokens, references))
    figures = {}
    for name, reports in writers.items():
        written = [tokens(section(report, FINDINGS) or report) for report in reports]
        figures[name] = {
            **overlap(words, written),
            **_clinical(truth, _present(reports), averaged, weights),
            "distinct_reports": len(set(reports)),
        }
    return {"averaged_labels": list(truth.columns[averaged]), "writers": figures}


def most_typical(reports: Sequence[str]) -> str:
    """The report whose word pairs the others most often share, with BLEU's brevity penalty."""
    pairs = {report: grams(tokens(report), 2) for report in set(reports)}
    holding = Counter(pair for report in reports for pair in pairs[report])
    usual = float(np.mean([pairs[report].total() for report in reports]))

    def score(report: str) -> float:
        length = max(1, pairs[report].total())
        return sum(holding[p] for p in pairs[report]) / length * min(1, np.exp(1 - usual / length))

    return max(sorted(pairs), key=score)


def nearest(features: np.ndarray, known: np.ndarray) -> np.ndarray:
    """For each row, the row of `known` with the highest cosine."""
    known = known / np.linalg.norm(known, axis=1, keepdims=True)
    starts = range(0, len(features), _NEIGHBOUR_BATCH)
    return np.concatenate(
        [(features[s : s + _NEIGHBOUR_BATCH] @ known.T).argmax(axis=1) for s in starts]
    )


def shuffled(reports: Sequence[str]) -> list[str]:
    """What a writer gives when each study has another's images."""
    order = np.random.default_rng(0).permutation(len(reports))
    return [reports[at] for at in np.roll(order, 1)[order.argsort()]]


def _present(reports: Sequence[str]) -> pd.DataFrame:
    return truth_from_reports(pd.Series(reports)) == PRESENT


def _clinical(
    truth: pd.DataFrame, said: pd.DataFrame, averaged: np.ndarray, weights: np.ndarray
) -> Figures:
    each = np.array(
        [metrics.rates(truth[n].to_numpy(), said[n].to_numpy(), weights)["f1"] for n in truth]
    )
    hits, total = (truth & said).sum(axis=1), truth.sum(axis=1) + said.sum(axis=1)
    micro = metrics.ratio(2 * weights @ hits.to_numpy(), weights @ total.to_numpy())
    return {
        "clinical_macro_f1": estimate(metrics.mean_of_known(each[averaged])),
        "clinical_micro_f1": estimate(micro),
        "clinical_f1": {name: estimate(f1)["value"] for name, f1 in zip(truth, each, strict=True)},
    }
