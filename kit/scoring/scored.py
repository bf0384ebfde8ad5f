"""Labelled films together with what a model said of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from kit.datasets.studies import Studies
from kit.datasets.survey import UNREADABLE, with_header_facts
from kit.parallel import progress
from kit.serving.classifier import OK, REFUSED, SKIPPED, Classifier, Outcome, Reading
from kit.serving.predictions import Row, to_row


@dataclass(frozen=True)
class Scored:
    studies: Studies  # The films that were read, and so have a reading.
    readings: list[Reading]
    rows: list[Row]  # Of the predictions table, also for the files that were refused.
    left_out: dict[str, int]

    @cached_property
    def truth(self) -> np.ndarray:
        return self.studies.truth.to_numpy()

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.array([reading.probabilities for reading in self.readings])


def read_studies(classifier: Classifier, studies: Studies) -> Iterable[Outcome]:
    inputs = zip(studies.table["path"], studies.patient_data(), strict=True)
    return progress(classifier.read_files(inputs), "Scoring", len(studies))


def score(classifier: Classifier, studies: Studies) -> Scored:
    wanted = studies.table.index[studies.table["left_out"] == ""]
    readings, rows, facts = [], [], []
    for outcome in read_studies(classifier, studies.usable()):
        rows.append(to_row(outcome, len(classifier.labels)))
        if outcome.film and outcome.reading:
            readings.append(outcome.reading)
            facts.append((OK, outcome.film.age, outcome.film.sex, outcome.film.view))
        else:
            cause = outcome.status.replace(REFUSED, UNREADABLE).removeprefix(SKIPPED)
            facts.append((cause, None, "", ""))
    headers = pd.DataFrame(facts, wanted, ["status", "age", "sex", "view"])
    headers = headers.reindex(studies.table.index)
    studies = with_header_facts(studies, headers)
    studies = studies.leave_out(headers["status"] != OK, headers["status"])
    return Scored(studies.usable(), readings, rows, studies.left_out_counts())
