"""Labelled sentences of real reports, from a table of ids and spans that holds no text."""

from pathlib import Path

import pandas as pd

from kit.errors import KitError
from kit.quality.triplets import Sentence, Triplet, sentences_of


def read_labelled(table: Path, reports: pd.DataFrame) -> tuple[list[Sentence], set[str]]:
    """The sentences, and the ids of their reports, which must stay out of training."""
    rows, texts = pd.read_csv(table), dict(zip(reports["id"], reports["report"], strict=True))
    labelled = []
    for (report, number, length), its in rows.groupby(["report", "sentence", "length"]):
        text = "".join(sentences_of(texts.get(report, ""))[number : number + 1])
        if len(text) != length:
            raise KitError(f"the reports lack sentence {number} of {report}; give all of Open-i")
        triplets = tuple(
            Triplet(
                (int(row.head_start), int(row.head_end)),
                row.relation,
                (int(row.tail_start), int(row.tail_end)),
                row.fault,
                bool(row.present),
            )
            for row in its.dropna().itertuples()
        )
        labelled.append(Sentence(text, triplets))
    return labelled, set(rows["report"])
