"""Studies' readings as rows of a table, as plain text, and as pages that name no patient."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from kit import outputs
from kit.files import replacing, write_text
from kit.imaging.reader import PRINTED_IDS
from kit.serving.decisions import PRESENT
from kit.serving.predictor import OK, Cells
from kit.serving.study_reading import StudyReading

Summary = Mapping[str, Any]  # As `StudyReading.summary` gives it.

_FIRST = (
    "path", "status", "view", "priority", "abnormality", "findings", "possible", "faults",
    "indeterminate", "cautions", "ctr",
)  # fmt: skip
_ON_REQUEST = ("disagreements", "disagreement_sentences", "page", "dicom", *PRINTED_IDS)
_SHOWN = ("cautions", "quality", "advice", "findings", "indeterminate", "not_assessed")
_IN_INDEX = (
    "status", "view", "priority", "abnormality", "findings", "possible", "quality",
    "disagreements", "cautions",
)  # fmt: skip
_FILM_SIDE, _MAP_SIDE = 900, 360


def study_row(summary: Summary) -> Cells:
    values = {
        **summary,
        "faults": summary["quality"],
        "files": [f["path"] for f in summary["files"]],
    }
    additional = _additional_models(summary)
    row = {name: values[name] for name in (*_FIRST, *_ON_REQUEST) if name in values}
    row |= {f"{name}_findings": result["findings"] for name, result in additional.items()}
    row["not_assessed"] = not_validated_in(summary, with_fusion=False)
    for name, result in additional.items():
        row |= {f"{name}_p_{label}": p for label, p in sorted(result["probabilities"].items())}
    row |= {f"p_{label}": value for label, value in sorted(summary["probabilities"].items())}
    row |= {name: values[name] for name in ("report", "files")}
    return {name: "|".join(cell) if isinstance(cell, list) else cell for name, cell in row.items()}


def study_columns(rows: Iterable[Cells]) -> list[str]:
    """Every column that any row has, with the long ones last."""
    names = dict.fromkeys(name for row in rows for name in row)
    return sorted(names, key=lambda name: (name in ("report", "files"), name.startswith("p_")))


def study_lines(summary: Summary) -> Iterator[str]:
    yield f"{summary['path']}: {summary['status']}"
    if summary["abnormality"] is not None:
        yield f"  Abnormality: {summary['abnormality']:.2f}"
    graded = [f"{n} (possible)" if n in summary["possible"] else n for n in summary["findings"]]
    for name in (*_SHOWN, *_ON_REQUEST):
        if value := graded if name == "findings" else summary.get(name):
            joint = " " if name in ("cautions", "advice") else ", "
            text = value if isinstance(value, str) else joint.join(value)
            yield f"  {name.replace('_', ' ').capitalize()}: {text}"
    if summary["ctr"]:
        yield f"  Cardiothoracic ratio: {summary['ctr']:.2f}"
    for name, result in _additional_models(summary).items():
        line = f"  {name}: {', '.join(result['findings']) or 'nothing is called present'}"
        unsure = ", ".join(result["not_assessed"])
        yield f"{line}. Not assessed: {unsure}" if unsure else line
    if summary["status"] == OK:
        yield "  Draft:"
        yield from (f"    {line}" for line in summary["report"].splitlines() if line)


def not_validated_in(summary: Summary, with_fusion: bool = True) -> list[str]:
    """The labels that have a score and no call. Another model's has its name after it."""
    others = {name: result["not_assessed"] for name, result in _additional_models(summary).items()}
    if with_fusion:
        others["fusion"] = summary.get("fusion_not_assessed", [])
    named = (f"{label} ({name})" for name, labels in others.items() for label in labels)
    return [*sorted(summary["not_assessed"]), *sorted(named)]


def _additional_models(summary: Summary) -> dict[str, Any]:
    return {name: v for name, v in summary.items() if isinstance(v, dict) and "not_assessed" in v}


def study_page(study: StudyReading) -> str:
    from kit.rendering import jpeg_uri, render  # Templates take time to import.

    films = [outcome.film for outcome in study.films.frontals if outcome.film]
    shown = [film for film in films if not film.burned_in_text]
    maps = [(label, *study.heat_map(label)) for label in study.called(PRESENT)]
    maps += [(fault.name, film, fault.heat_map) for film, fault in study.faults]
    anatomy, measured = study.anatomy, study.measured_film
    outlined = (
        anatomy.overlay(measured) if anatomy and measured and not measured.burned_in_text else None
    )
    return render(
        "study.html",
        study=study,
        films=[jpeg_uri(film.pixels, _FILM_SIDE) for film in shown],
        outlined=None if outlined is None else jpeg_uri(outlined),
        withheld=len(shown) < len(films),
        maps=[
            {"label": label, "uri": jpeg_uri(heat_map.overlay(film.pixels, _MAP_SIDE))}
            for label, film, heat_map in maps
            if not film.burned_in_text
        ],
    )


def write_study_page(study: StudyReading, folder: Path) -> Path:
    page = study_page(study).encode()
    path = folder / outputs.page_name(page)
    outputs.check([outputs.Output(path, outputs.Kind.PAGE)], ())  # It may have been edited.
    with replacing(path) as partial:
        partial.write_bytes(page)
    return path


def with_index(summaries: Iterable[Summary], path: Path | None, ids: bool) -> Iterator[Any]:
    """Pass the summaries on, and then write the index of their pages, the most urgent first.

    A path may name a patient, so it is shown only with the `ids`.
    """
    rows: list[dict[str, Any]] = []
    for number, summary in enumerate(summaries, start=1):
        if path:
            row = {name: summary.get(name) for name in _IN_INDEX}
            known = (summary.get(name) for name in ("path", *PRINTED_IDS)) if ids else ()
            page = Path(summary.get("page", "")).name
            rows.append(row | {"number": number, "page": page, "ids": list(filter(None, known))})
        yield summary
    if path:
        from kit.rendering import render

        rows.sort(key=lambda row: -(row["priority"] or 0))
        write_text(path, render("index.html", rows=rows, ids=ids))
