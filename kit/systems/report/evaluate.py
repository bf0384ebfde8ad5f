"""Scores a report model, or a table of another tool's reports, beside baselines."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from kit.datasets.inputs import Input
from kit.datasets.loading import load_studies
from kit.datasets.matching import NO_FILE
from kit.datasets.pairing import (
    MATCHED_WITH,
    NoReports,
    distinct_texts,
    load_pairs,
    whole_studies,
    with_texts,
)
from kit.datasets.relabel import as_findings
from kit.datasets.report_labels import stated_findings
from kit.datasets.reports import read_reports
from kit.datasets.scan import UNREADABLE
from kit.datasets.studies import Studies
from kit.datasets.tables import require_columns
from kit.files import PathLike
from kit.labels import FINDINGS as LABELS
from kit.parallel import in_chunks, ordered_map, progress
from kit.rendering import with_interval
from kit.scoring.metrics import Metrics, bootstrap_weights
from kit.scoring.results import (
    Evaluator,
    Request,
    describe_evaluation,
    frontal_in,
    hash_of,
    read_predictions,
    rows_of_split,
    truth_cells,
    write_evaluation,
)
from kit.serving.bundle import shipped
from kit.serving.classifier import Classifier
from kit.serving.gate import shipped_gate
from kit.serving.predictions import columns
from kit.serving.predictor import OK, Cells
from kit.serving.report import BEAM_WIDTH, STUDIES_A_BATCH, Draft, Reporter, draft_cells
from kit.serving.study import StudyFilms, encode_study
from kit.systems.report.agreement import agreement, agreement_lines
from kit.systems.report.metrics import compare_writers, most_typical, nearest, shuffled
from kit.text import grammar
from kit.text.labeller import DENIED, PRESENT, UNCERTAIN, nih_labeller
from kit.text.sections import FINDINGS, section

# Side, place, size, earlier films, devices, history, and an all-clear.
UNSEEN_CLAIM = re.compile(
    r"\b(?:left|right|bi(?:lateral|basilar)|upper|middle|lower|apical|basilar|\d+|[cm]m|small|large|"
    r"mild(?:ly)?|moderate(?:ly)?|severe|stable|unchanged|prior|previous|new|again|interval|"
    r"tubes?|catheters?|pacemaker|clips|sternotomy|history|normal|unremarkable|clear|acute)\b",
    re.IGNORECASE,
)

_PAGE = "report_evaluation.html"
_VALUES = {grammar.PRESENT: PRESENT, grammar.POSSIBLE: UNCERTAIN, grammar.ABSENT: DENIED}
findings_section = partial(section, name=FINDINGS)
Encoded = Callable[[list[Input]], np.ndarray | None]  # A study's features, if they are at hand.


class _Written(NamedTuple):
    draft: Draft
    free_text: str
    features: np.ndarray
    film_hash: bytes


def evaluate_reporter(
    request: Request,
    reports: PathLike | None = None,
    encoder: PathLike | None = None,
    beam: int = BEAM_WIDTH,
) -> Metrics:
    model, _, out, split, where, _ = request
    reporter = Reporter(model, encoder, beam)
    try:
        listed = load_targets(request, reports)
    except NoReports:  # The labels still say how far the drafts are right.
        labelled = load_studies(request.data, where, request.uncertain, as_findings)
        listed = frontal_in(labelled, split)
    return evaluate_pairs(reporter, listed, split, out, where)


def evaluate_pairs(
    reporter: Reporter,
    listed: Studies,
    split: str,
    out: Path | None,
    where: Sequence[str] = (),
    encoded: Encoded | None = None,
) -> Metrics:
    chosen = rows_of_split(listed, split)
    scored = listed.select(chosen)
    studies, films = whole_studies(scored)
    has_reports = bool((studies.table["report"] != "").any())
    written, cells = _write_all(reporter, films, with_free_text=has_reports)
    targets = studies.with_labels(LABELS).targets
    truths = truth_cells(stated_findings(studies.table["report"]) if has_reports else targets)
    rows = [row | truth for own, truth in zip(cells, truths, strict=True) for row in own]
    studies = studies.exclude(np.array([w is None for w in written]), f"{UNREADABLE}see its row")
    left_out = scored.excluded_counts() | studies.excluded_counts()
    kept = [one for one in written if one]
    drafts, free_texts = [one.draft.text for one in kept], [one.free_text for one in kept]
    studies = studies.usable().assign(film_hash=[one.film_hash for one in kept])
    metrics = describe_evaluation(reporter.bundle, studies, split, left_out, where)
    points = reporter.encoder.manifest.operating_points
    metrics["not_validated"] = [point.label for point in points if not point.validated]
    if has_reports:
        writers = {"grounded": drafts, "ungrounded": free_texts}
        writers["shuffled_images"] = shuffled(free_texts)
        features = np.array([one.features for one in kept])
        writers |= baselines(listed.select(~chosen), studies, reporter.encoder, features, encoded)
        metrics |= _score_writers(listed, studies, writers)
    rates = agreement(drafts, studies)
    metrics |= {
        "headline": "\n".join([*agreement_lines(rates), metrics.get("headline", "Scored")]),
        "agreement": rates,
        "beam": reporter.beam,
        "grounding": _check_drafts(kept),
    }
    if out:
        write_evaluation(out, metrics, _PAGE, {}, ([*columns(reporter), *truths[0]], rows))
    return metrics


def _write_all(
    reporter: Reporter, films: list[list[Input]], with_free_text: bool
) -> tuple[list[_Written | None], list[list[Cells]]]:
    def write(batch: Sequence[list[Input]]) -> list[tuple[_Written | None, list[Cells]]]:
        studies = [encode_pair(reporter.encoder, inputs) for inputs in batch]
        readable = [study for study in studies if study.frontals]
        texts = iter(reporter.free_text(readable) if readable and with_free_text else ())
        return [one(study, next(texts, "") if study.frontals else "") for study in studies]

    def one(study: StudyFilms, free_text: str) -> tuple[_Written | None, list[Cells]]:
        if not study.frontals:
            return None, [outcome.row() for outcome in study.outcomes]
        reading, draft = study.together(), reporter.draft(study)
        cells = draft_cells(draft, study)
        rows = [o.row() | (cells if o.status == OK else {}) for o in study.outcomes]
        film_hash = next(hash_of(outcome.film) for outcome in study.frontals if outcome.film)
        return _Written(draft, free_text, reading.features, film_hash), rows

    batches = ordered_map(write, in_chunks(films, STUDIES_A_BATCH))
    each = list(
        progress((r for batch in batches for r in batch), "Writing", len(films), unit="study")
    )
    return [written for written, _ in each], [rows for _, rows in each]


def _check_drafts(written: list[_Written]) -> Metrics:
    labeller = nih_labeller()

    def differs(draft: Draft) -> bool:
        claims = draft.facts.claims()
        meant = {n: _VALUES[c.grade] for c in claims for n in c.labels if n in labeller.labels}
        return labeller.values(draft.text) != meant

    def has_unseen_claim(draft: Draft) -> bool:
        seen = {claim.side for claim in draft.facts.claims()}
        seen |= set(f"{draft.facts.ratio:.2f}".split(".") if draft.facts.ratio else ())
        return not {word.lower() for word in UNSEEN_CLAIM.findall(draft.text)} <= seen

    return {
        "drafts": len(written),
        "differ_from_the_calls": sum(differs(one.draft) for one in written),
        "with_unseen_claims": sum(has_unseen_claim(one.draft) for one in written),
        "ungrounded_with_unseen_claims": sum(
            bool(UNSEEN_CLAIM.search(one.free_text)) for one in written
        ),
        "sentences": sum(one.draft.sentences for one in written),
        "fixed_sentences": sum(one.draft.fixed for one in written),
    }


def evaluate_table(request: Request, reports: PathLike | None = None) -> Metrics:
    """Its `model` is a table of `path` and `report`. The films themselves need not be there."""
    table, _, out, split, where, _ = request
    listed = load_targets(request, reports, files_needed=False)
    chosen = rows_of_split(listed, split)
    rows = read_predictions(Path(table), listed.table["path"])
    require_columns(rows, ["report"], Path(table))
    theirs = listed.table["path"].map(rows["report"].set_axis(rows["path"]))
    scored = listed.assign(theirs=theirs).select(chosen)
    scored = scored.exclude(scored.table["theirs"].isna(), "the table has no report for it")
    studies, films = whole_studies(scored)
    writers = {"table": studies.table["theirs"].tolist()}
    writers["shuffled_images"] = shuffled(writers["table"])
    encoder = Classifier(shipped("chexnet"))
    writers |= baselines(listed.select(~chosen), studies, encoder, study_features(encoder, films))
    metrics = describe_evaluation(None, studies, split, scored.excluded_counts(), where)
    metrics |= _score_writers(listed, studies, writers)
    if out:
        truths = truth_cells(stated_findings(studies.table["report"]))
        each = zip(studies.table["path"], writers["table"], truths, strict=True)
        cells = [{"path": path, "status": OK, "report": text} | y for path, text, y in each]
        write_evaluation(out, metrics, _PAGE, {}, (list(cells[0]), cells))
    return metrics


def with_targets(studies: Studies, reports: pd.DataFrame | None) -> Studies:
    return with_texts(studies, reports, findings_section, "its report has no Findings section")


def encode_pair(encoder: Classifier, films: Sequence[Input]) -> StudyFilms:
    """A labelled study is never refused. The gate only says which of its films are frontal."""
    study = encode_study(encoder, films, shipped_gate().check if films[1:] else None)
    return study if study.frontals or not films[1:] else encode_study(encoder, films)


def load_targets(request: Request, reports: PathLike | None, files_needed: bool = True) -> Studies:
    studies = load_pairs(request.data, request.where, request.uncertain, bool(reports))
    studies = frontal_in(studies, request.split)
    if not files_needed:
        studies = studies.assign(left_out=studies.table["left_out"].replace(NO_FILE, ""))
    return with_targets(studies, read_reports(reports) if reports else None)


def study_features(
    encoder: Classifier, films: list[list[Input]], encoded: Encoded | None = None
) -> np.ndarray:
    """A row a study, NaN where it cannot be read."""

    def features(inputs: list[Input]) -> np.ndarray | None:
        if encoded and (known := encoded(inputs)) is not None:
            return known
        return next((reading.features for reading in encode_pair(encoder, inputs).readings), None)

    found = list(progress(ordered_map(features, films), "Neighbours", len(films), unit="study"))
    unread = np.full(next((len(row) for row in found if row is not None), 1), np.nan)
    return np.array([unread if row is None else row for row in found])


def baselines(
    others: Studies,
    scored: Studies,
    encoder: Classifier,
    features: np.ndarray,
    encoded: Encoded | None = None,
) -> dict[str, list[str]]:
    """From `train`. Without one, the constant is the best of the references themselves."""
    training = others.in_split("train")
    if not (training.table["left_out"] == "").any():
        return {"constant": [most_typical(scored.table["report"].tolist())] * len(scored)}
    training, films = whole_studies(training)
    texts = training.table["report"].to_numpy()
    writers = {"constant": [most_typical(texts.tolist())] * len(scored)}
    if not np.isnan(features).any():
        known = study_features(encoder, films, encoded)
        if (read := ~np.isnan(known[:, 0])).any():
            writers["nearest_neighbour"] = texts[read][nearest(features, known[read])].tolist()
    return writers


def _score_writers(
    listed: Studies, studies: Studies, writers: Mapping[str, Sequence[str]]
) -> Metrics:
    weights = bootstrap_weights(studies.patients())
    metrics = compare_writers(studies.table["report"].tolist(), writers, weights)
    if MATCHED_WITH in listed.table:
        metrics["distinct_texts"] = distinct_texts(listed).to_dict("index")
    lines = [
        f"{name}: clinical macro F1 {with_interval(s['clinical_macro_f1'])}, BLEU-1 "
        f"{s['bleu_1']:.3f}, BLEU-4 {s['bleu_4']:.3f}, ROUGE-L {s['rouge_l']:.3f}, CIDEr "
        f"{s['cider']:.3f}, {s['distinct_reports']} distinct"
        for name, s in metrics["writers"].items()
    ]
    return {"system": "report", "headline": "\n".join([*lines, "Scored"]), **metrics}


EVALUATOR = Evaluator(evaluate_reporter)
