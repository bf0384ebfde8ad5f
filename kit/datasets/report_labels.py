"""Labels for data that has only reports."""

import logging

import pandas as pd

from kit.text.labeller import Labeller

log = logging.getLogger(__name__)

LABELS_FROM_REPORTS = "labels_from_reports"  # A column of the studies, where that is known.


def truth_from_reports(reports: pd.Series, name: str = "") -> pd.DataFrame:
    """A finding that is not mentioned is absent; without a report, all are unknown.

    If the data's `name` is given, the user is told.
    """
    if name:
        log.warning("%s has no labels: taking the 14 findings from its reports, by rule.", name)
    labeller = Labeller()
    said = {text: labeller.values(text) for text in reports.unique()}
    truth = pd.DataFrame([said[t] for t in reports], reports.index, labeller.labels, dtype=float)
    truth = truth.fillna(0).where(reports != "", axis=0)
    truth.attrs[LABELS_FROM_REPORTS] = True
    return truth
