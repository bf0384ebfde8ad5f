"""Labelled films together with what a model said of them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from kit.datasets.studies import Studies
from kit.datasets.survey import UNREADABLE, with_header_facts
from kit.parallel import progress
from kit.serving.classifier import OK, REFUSED, SKIPPED, Classifier, Reading
from kit.serving.predictions import Row, to_row


@dataclass(frozen=True)
class Scored:
    studies: Studies  # The films that were read, and so have a reading.
    readings: list[Reading]
    rows: list[Row]  # Of the predictions table, also for the files that were refused.
    left_out: dict[str, int]

    @property
    def truth(self) -> np.ndarray:
        return self.studies.truth.to_numpy()

    @property
    def probabilities(self) -> np.ndarray:
        return np.array([reading.probabilities for reading in self.readings])


def score(classifier: Classifier, studies: Studies) -> Scored:
    wanted = studies.table.loc[studies.table["left_out"] == "", "path"]
    readings, rows, facts = [], [], []
    for outcome in progress(classifier.read_files(wanted), "Scoring", len(wanted)):
        rows.append(to_row(outcome, len(classifier.labels)))
        if outcome.film and outcome.reading:
            readings.append(outcome.reading)
            facts.append((OK, outcome.film.age, outcome.film.sex, outcome.film.view))
        else:
            cause = outcome.status.replace(REFUSED, UNREADABLE).removeprefix(SKIPPED)
            facts.append((cause, None, "", ""))
    headers = pd.DataFrame(facts, wanted.index, ["status", "age", "sex", "view"])
    headers = headers.reindex(studies.table.index)
    studies = with_header_facts(studies, headers)
    studies = studies.leave_out(headers["status"] != OK, headers["status"])
    return Scored(studies.usable(), readings, rows, studies.left_out_counts())
