"""What every evaluation of reports needs: the references, the baselines and the figures."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from kit.datasets.inputs import Input
from kit.datasets.matching import NO_FILE
from kit.datasets.pairing import MATCHED_WITH, distinct_texts
from kit.datasets.pairs import load_pairs, whole_studies, with_texts
from kit.datasets.reports import read_reports
from kit.datasets.studies import Studies
from kit.files import PathLike
from kit.parallel import ordered_map, progress
from kit.rendering import with_interval
from kit.scoring import report_scores
from kit.scoring.intervals import bootstrap_weights
from kit.scoring.results import describe_data
from kit.scoring.summary import Figures
from kit.serving.bundle import Bundle
from kit.serving.classifier import Classifier
from kit.serving.gate import shipped_gate
from kit.serving.study import StudyFilms, look_at_study
from kit.text.sections import FINDINGS, section

findings_section = partial(section, name=FINDINGS)


def with_targets(studies: Studies, reports: pd.DataFrame | None) -> Studies:
    return with_texts(studies, reports, findings_section, "its report has no Findings section")


def look_at_pair(encoder: Classifier, films: Sequence[Input]) -> StudyFilms:
    """A labelled study is never refused. The gate only says which of its films are frontal."""
    study = look_at_study(encoder, films, shipped_gate().behind(encoder) if films[1:] else None)
    return study if study.frontals or not films[1:] else look_at_study(encoder, films)


def load_targets(
    data: PathLike | Sequence[PathLike],
    where: Sequence[str],
    uncertain: str,
    reports: PathLike | None,
    files_needed: bool = True,
) -> Studies:
    studies = load_pairs(data, where, uncertain, bool(reports))
    if not files_needed:
        studies = studies.assign(left_out=studies.table["left_out"].replace(NO_FILE, ""))
    return with_targets(studies, read_reports(reports) if reports else None)


def study_features(encoder: Classifier, films: list[list[Input]]) -> np.ndarray:
    """A row a study, NaN where it cannot be read."""

    def features(inputs: list[Input]) -> np.ndarray | None:
        return next((reading.features for reading in look_at_pair(encoder, inputs).readings), None)

    found = list(progress(ordered_map(features, films), "Neighbours", len(films), unit="study"))
    unread = np.full(next((len(row) for row in found if row is not None), 1), np.nan)
    return np.array([unread if row is None else row for row in found])


def baselines(
    others: Studies, scored: Studies, encoder: Classifier, features: np.ndarray
) -> dict[str, list[str]]:
    """From `train`. Without one, the constant is the best of the references themselves."""
    training = others.in_split("train")
    if not (training.table["left_out"] == "").any():
        return {
            "constant": [report_scores.most_typical(scored.table["report"].tolist())] * len(scored)
        }
    training, films = whole_studies(training)
    texts = training.table["report"].to_numpy()
    writers = {"constant": [report_scores.most_typical(texts.tolist())] * len(scored)}
    if not np.isnan(features).any():
        known = study_features(encoder, films)
        if (read := ~np.isnan(known[:, 0])).any():
            writers["nearest_neighbour"] = texts[read][
                report_scores.nearest(features, known[read])
            ].tolist()
    return writers


def report_figures(
    listed: Studies,
    studies: Studies,
    split: str,
    left_out: Mapping[str, int],
    bundle: Bundle | None,
    writers: Mapping[str, Sequence[str]],
) -> Figures:
    weights = bootstrap_weights(studies.patients())
    figures = report_scores.compare_writers(studies.table["report"].tolist(), writers, weights)
    if MATCHED_WITH in listed.table:
        figures["distinct_texts"] = distinct_texts(listed).to_dict("index")
    lines = [
        f"{name}: clinical macro F1 {with_interval(s['clinical_macro_f1'])}, BLEU-1 "
        f"{s['bleu_1']:.3f}, BLEU-4 {s['bleu_4']:.3f}, ROUGE-L {s['rouge_l']:.3f}, CIDEr "
        f"{s['cider']:.3f}, {s['distinct_reports']} distinct"
        for name, s in figures["writers"].items()
    ]
    return {
        "system": "report",
        "headline": "\n".join([*lines, "Scored"]),
        "data": describe_data(studies, split, left_out, bundle),
        **figures,
    }
