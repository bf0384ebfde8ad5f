"""Scores a report model, and checks that its drafts are grounded."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kit.datasets.inputs import Input
from kit.datasets.pairs import whole_studies
from kit.datasets.studies import Studies
from kit.datasets.survey import UNREADABLE
from kit.files import PathLike
from kit.parallel import in_chunks, ordered_map, progress
from kit.rendering import render
from kit.scoring import report_scores
from kit.scoring.report_pairs import baselines, load_targets, look_at_pair, report_figures
from kit.scoring.results import PREDICTIONS_FILE, Request, rows_of_split, write_results
from kit.scoring.summary import Figures
from kit.serving.grounding import Draft
from kit.serving.predictions import columns, write_rows
from kit.serving.predictor import OK, Cells
from kit.serving.reporter import BEAM_WIDTH, STUDIES_A_BATCH, Reporter, draft_cells
from kit.serving.study import StudyFilms
from kit.text.labeller import DENIED, PRESENT, Labeller

# Side, place, size, earlier films, devices, history, and an all-clear.
UNSEEN_CLAIM = re.compile(
    r"\b(?:left|right|bi(?:lateral|basilar)|upper|middle|lower|apical|basilar|\d+|[cm]m|small|large|"
    r"mild(?:ly)?|moderate(?:ly)?|severe|stable|unchanged|prior|previous|new|again|interval|"
    r"tubes?|catheters?|pacemaker|clips|sternotomy|history|normal|unremarkable|clear|acute)\b",
    re.IGNORECASE,
)

_CALL_OF = {PRESENT: "present", DENIED: "absent"}


class _Written(NamedTuple):
    draft: Draft
    free_text: str
    called: dict[str, str]
    features: np.ndarray


def evaluate_reporter(
    request: Request,
    reports: PathLike | None = None,
    encoder: PathLike | None = None,
    beam: int = BEAM_WIDTH,
) -> Figures:
    model, data, out, split, where, uncertain = request
    reporter = Reporter(model, encoder, beam)
    return evaluate_pairs(reporter, load_targets(data, where, uncertain, reports), split, out)


def evaluate_pairs(reporter: Reporter, listed: Studies, split: str, out: Path | None) -> Figures:
    chosen = rows_of_split(listed, split)
    scored = listed.select(chosen)
    studies, films = whole_studies(scored)
    written, rows = _write_all(reporter, films)
    studies = studies.leave_out(np.array([w is None for w in written]), f"{UNREADABLE}see its row")
    left_out = scored.left_out_counts() | studies.left_out_counts()
    kept = [one for one in written if one]
    writers = {
        "grounded": [one.draft.text for one in kept],
        "ungrounded": [one.free_text for one in kept],
    }
    writers["shuffled_images"] = report_scores.shuffled(writers["ungrounded"])
    features = np.array([one.features for one in kept])
    others = baselines(listed.select(~chosen), studies.usable(), reporter.encoder, features)
    figures = report_figures(
        listed, studies.usable(), split, left_out, reporter.bundle, writers | others
    )
    figures |= {"beam": reporter.beam, "grounding": _check_drafts(kept)}
    if out:
        write_rows(out / PREDICTIONS_FILE, columns(reporter), rows)
        write_results(out, figures, render("report_evaluation.html", m=figures))
    return figures


def _write_all(
    reporter: Reporter, films: list[list[Input]]
) -> tuple[list[_Written | None], list[Cells]]:
    def write(batch: Sequence[list[Input]]) -> list[tuple[_Written | None, list[Cells]]]:
        studies = [look_at_pair(reporter.encoder, inputs) for inputs in batch]
        readable = [study for study in studies if study.frontals]
        texts = iter(reporter.free_text(readable) if readable else ())
        return [one(study, next(texts) if study.frontals else "") for study in studies]

    def one(study: StudyFilms, free_text: str) -> tuple[_Written | None, list[Cells]]:
        if not study.frontals:
            return None, [outcome.row() for outcome in study.outcomes]
        reading, draft = study.together(), reporter.draft(study)
        cells = draft_cells(draft, study)
        rows = [o.row() | (cells if o.status == OK else {}) for o in study.outcomes]
        return _Written(draft, free_text, reading.called, reading.features), rows

    batches = ordered_map(write, in_chunks(films, STUDIES_A_BATCH))
    each = list(
        progress((r for batch in batches for r in batch), "Writing", len(films), unit="study")
    )
    return [written for written, _ in each], [row for _, rows in each for row in rows]


def _check_drafts(written: list[_Written]) -> Figures:
    labeller = Labeller()

    def differs(one: _Written) -> bool:
        said = {name: _CALL_OF.get(v) for name, v in labeller.values(one.draft.text).items()}
        called = {name: one.called.get(name) for name in labeller.labels}
        return said != {name: call for name, call in called.items() if call in _CALL_OF.values()}

    return {
        "drafts": len(written),
        "differ_from_the_calls": sum(map(differs, written)),
        "with_unseen_claims": sum(bool(UNSEEN_CLAIM.search(one.draft.text)) for one in written),
        "ungrounded_with_unseen_claims": sum(
            bool(UNSEEN_CLAIM.search(one.free_text)) for one in written
        ),
        "sentences": sum(one.draft.sentences for one in written),
        "fixed_sentences": sum(one.draft.fixed for one in written),
    }
