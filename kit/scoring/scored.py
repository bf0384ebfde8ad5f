"""Labelled films together with what a model said of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from kit.datasets.studies import Studies
from kit.datasets.survey import UNREADABLE, with_header_facts
from kit.parallel import progress
from kit.serving.predictor import OK, REFUSED, SKIPPED, Cells, Outcome, Predictor
from kit.serving.reading import Reading


@dataclass(frozen=True)
class Scored:
    studies: Studies  # The films that were read, and so have a reading.
    readings: list[Reading]
    rows: list[Cells]  # Of the predictions table, also for the files that were refused.
    left_out: dict[str, int]

    @cached_property
    def truth(self) -> np.ndarray:
        return self.studies.truth.to_numpy()

    @cached_property
    def probabilities(self) -> np.ndarray:
        return np.array([reading.probabilities for reading in self.readings])


def read_studies(predictor: Predictor, studies: Studies) -> Iterable[Outcome]:
    return progress(predictor.read_files(studies.inputs()), "Scoring", len(studies))


def score(predictor: Predictor, studies: Studies) -> Scored:
    wanted = studies.table.index[studies.table["left_out"] == ""]
    readings, rows, facts = [], [], []
    for outcome in read_studies(predictor, studies.usable()):
        rows.append(outcome.row())
        if outcome.film and outcome.reading:
            readings.append(replace(outcome.reading, grid=None))  # 200 kB a film.
            facts.append((OK, outcome.film.age, outcome.film.sex, outcome.film.view))
        else:
            cause = outcome.status.replace(REFUSED, UNREADABLE).removeprefix(SKIPPED)
            facts.append((cause, None, "", ""))
    headers = pd.DataFrame(facts, wanted, ["status", "age", "sex", "view"])
    headers = headers.reindex(studies.table.index)
    studies = with_header_facts(studies, headers)
    studies = studies.leave_out(headers["status"] != OK, headers["status"])
    return Scored(studies.usable(), readings, rows, studies.left_out_counts())
