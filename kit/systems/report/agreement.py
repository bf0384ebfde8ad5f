"""How far drafts agree with the films' labels, as the labeller reads them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from kit.datasets.relabel import abnormal_truth
from kit.datasets.studies import Studies
from kit.labels import COMMON_FINDINGS, FINDINGS
from kit.rendering import AGREEMENT_ROWS, with_interval
from kit.scoring.metrics import Metrics, bootstrap_weights, estimate, ratio
from kit.text.labeller import DENIED, PRESENT, UNCERTAIN, nih_labeller


def agreement(drafts: Sequence[str], studies: Studies) -> Metrics:
    """Each rate of `AGREEMENT_ROWS` with its interval, and the count that it is a share of.

    A draft raises what it states or calls possible. Unknown labels count for nothing.
    """
    said = pd.DataFrame(map(nih_labeller().values, drafts), columns=FINDINGS, dtype=float)
    truth, weights = studies.with_labels(FINDINGS).targets, bootstrap_weights(studies.patients())
    known, raised = truth.notna(), said.isin((PRESENT, UNCERTAIN))
    silent = ~raised.any(axis=1)

    def rate(hits: pd.Series, among: pd.Series) -> Metrics:
        """Both count a film's cases."""
        top, bottom = (counts.to_numpy(np.float32) for counts in (hits, among))
        return {**estimate(ratio(weights @ top, weights @ bottom)), "of": int(bottom.sum())}

    def of_claims(value: int) -> Metrics:
        claimed = said == value
        return rate((claimed & (truth == 1)).sum(axis=1), (claimed & known).sum(axis=1))

    def of_films(hits: pd.Series, among: pd.Series) -> Metrics:
        return rate(hits & among, among)

    rates = (
        of_claims(PRESENT),
        rate((said == PRESENT).sum(axis=1), pd.Series(1, said.index)),
        of_claims(UNCERTAIN),
        of_claims(DENIED),
        of_films(raised["pneumothorax"], truth["pneumothorax"] == 1),
        of_films(silent, (truth[list(COMMON_FINDINGS)] == 1).any(axis=1)),
        of_films(silent, abnormal_truth(studies, or_any_label=True) == 0),
    )
    return dict(zip(AGREEMENT_ROWS, rates, strict=True))


def agreement_lines(rates: Metrics) -> list[str]:
    return [f"{AGREEMENT_ROWS[n]}: {with_interval(r)} of {r['of']}" for n, r in rates.items()]
