"""Read each study with all the models: quality, findings and a draft."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from kit import cli, outputs
from kit.datasets.identity import group_studies
from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import PathLike, as_paths
from kit.imaging.discovery import is_document, is_table
from kit.imaging.reader import read_ids
from kit.outputs import Kind, Output
from kit.parallel import FILMS_AHEAD, ordered_map, progress, tune_process
from kit.serving.predictions import expect, journalled, list_inputs, write_rows
from kit.serving.predictor import OK
from kit.serving.study_output import (
    not_validated_in,
    study_columns,
    study_lines,
    study_row,
    with_index,
    write_study_page,
)
from kit.serving.study_reader import StudyReader
from kit.text.limits import read_report_file


def read(
    paths: PathLike | Sequence[PathLike],
    report: PathLike | None = None,
    out: PathLike | None = None,
    csv: PathLike | None = None,
    models: Sequence[PathLike] = (),
    ids: bool = False,
    beam: int | None = None,
    dicom: PathLike | None = None,
) -> list[dict[str, Any]]:
    """One dictionary a study, as `--json` prints it. The arguments are the command's."""
    return list(_read(paths, report, out, csv, models, ids, beam, dicom))


def _read(
    paths: PathLike | Sequence[PathLike],
    report: PathLike | None,
    out: PathLike | None,
    csv: PathLike | None,
    models: Sequence[PathLike],
    ids: bool,
    beam: int | None,
    dicom: PathLike | None,
) -> Iterator[dict[str, Any]]:
    expect(paths)
    reader = StudyReader([models] if isinstance(models, PathLike) else models)
    written = [Path(path) for path in (out, csv) if path]
    with_history = (m.labels for m in reader.additional_models.values() if m.takes_patient_data)
    labels = list(dict.fromkeys(chain.from_iterable(with_history)))
    inputs = list_inputs(paths, written, labels or None)
    folders = [Output(folder or None, Kind.FOLDER) for folder in (out, dicom)]
    index = Path(out, outputs.INDEX_PAGE) if out else None
    outputs.check(
        [*folders, Output(index, Kind.PAGE), Output(csv or None, Kind.STUDIES)],
        [*as_paths(paths), report, *(given.path for given in inputs)],
    )
    studies = [[inputs[at] for at in group] for group in group_studies(inputs)]
    if report:
        studies = _with_reports(studies, Path(report))
    if dicom:
        from kit.integration.dicom_output import DicomWriter  # pydicom is slow to import.

        writer = DicomWriter(reader)

    def summarise(files: list[Input]) -> dict[str, Any]:
        study = reader.read(files, beam)
        summary = study.summary()
        if out and study.status == OK:
            summary["page"] = str(write_study_page(study, Path(out)))
        if dicom and study.status == OK:
            summary["dicom"] = [str(path) for path in writer.write(study, Path(dicom))]
        return summary | read_ids(study.path).printed() if ids else summary

    def summaries(first: int) -> Iterator[dict[str, Any]]:
        each = ordered_map(summarise, studies[first:], FILMS_AHEAD)
        return iter(progress(each, "Reading", len(studies), first, unit="study"))

    if not csv:
        yield from with_index(summaries(0), index, ids)
        return
    job = reader.identity(), studies, written, ids, beam, dicom
    with journalled(Path(csv), job, (given.path for given in inputs), summaries) as journal:
        write_rows(Path(csv), study_columns(map(study_row, journal)), map(study_row, journal))
        yield from with_index(journal, index, ids)


def _with_reports(studies: list[list[Input]], path: Path) -> list[list[Input]]:
    """`path` is one study's report, or a table of them by `path`, accession number or study UID."""
    if is_table(path):
        from kit.datasets.accession import key_heading, match_table  # pandas is slow to import.

        if key_heading(path):
            files = [file.path for study in studies for file in study]
            match = match_table(path, [file for file in files if not is_document(file)])
            texts = match.by_file(match.cells["report"]) if "report" in match.cells else {}
            reports = {os.path.abspath(file): text for file, text in texts.items() if text}
        else:
            reports = {os.path.abspath(row.path): row.report for row in list_inputs(path)}
        found = [
            [f._replace(report=reports.get(os.path.abspath(f.path))) for f in s] for s in studies
        ]
        used = {os.path.abspath(file.path) for study in found for file in study if file.report}
        if not used:
            raise KitError(f"{path} has a 'report' for none of these films")
        if unused := len(reports) - len(used):
            cli.log.warning("%s: %d rows are blank, or name none of these films.", path, unused)
        return found
    # The report itself may lie in the study's folder.
    studies = [s for s in studies if os.path.abspath(s[0].path) != os.path.abspath(path)]
    if len(studies) > 1:
        raise KitError(
            f"{path} is one report, and there are {len(studies)} studies. Give a table with the "
            "columns 'path' and 'report', and 'study_id' for films that belong together"
        )
    text = read_report_file(path)
    if not text.strip():
        raise KitError(f"{path} is empty")
    return [[file._replace(report=text) for file in study] for study in studies]


def _command(
    paths: cli.Paths,
    report: Annotated[
        Path | None,
        typer.Option(help="A report to compare, or a table of them by path or accession number."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for a page a study, and an index.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(help="A table with one row a study.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one object a line.")] = False,
    model: cli.AdditionalModels = None,
    ids: Annotated[bool, typer.Option("--ids", help="Add the DICOM header's ids.")] = False,
    beam: cli.Beam = None,
    dicom: Annotated[
        Path | None,
        typer.Option(
            help="A folder for a DICOM capture and report a study. They name the patient."
        ),
    ] = None,
) -> None:
    """Gate, quality, findings and a draft for each study. With --csv, the same command resumes."""
    tune_process()
    counts: Counter[str] = Counter()
    not_validated: dict[str, None] = {}
    for summary in _read(paths, report, out, csv, model or (), ids, beam, dicom):
        counts.update(file["status"].split(":")[0] for file in summary["files"])
        not_validated |= dict.fromkeys(not_validated_in(summary))
        if as_json:
            print(json.dumps(summary), flush=True)
        elif not csv:
            typer.echo("\n".join(study_lines(summary)).encode(errors="backslashreplace"))
    cli.finish_reading(csv or "Files", counts, list(not_validated))


if __name__ == "__main__":
    cli.run(_command)
