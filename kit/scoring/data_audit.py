"""What is in a data set, and what would make a score on it too high."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kit.datasets.splits import find_leaks
from kit.datasets.studies import Studies
from kit.datasets.survey import survey
from kit.datasets.tables import write_table
from kit.files import write_text
from kit.rendering import render
from kit.scoring.shortcuts import SHORTCUT_AUROC, find_shortcuts, shortcut_aurocs


class Audit(NamedTuple):
    """The summary names no file or patient; the three tables do."""

    summary: dict[str, Any]
    leaks: pd.DataFrame
    duplicates: pd.DataFrame
    left_out: pd.DataFrame

    def write(self, folder: Path) -> None:
        for name in ("leaks", "duplicates", "left_out"):
            write_table(getattr(self, name), folder / f"{name}.csv")
        write_text(folder / "audit.json", json.dumps(self.summary, indent=1))
        page = render("audit.html", a=self.summary, shortcut_auroc=SHORTCUT_AUROC)
        write_text(folder / "report.html", page)


def audit_studies(listed: Studies) -> Audit:
    listed = survey(listed)
    studies = listed.usable()
    leaks, duplicates = find_leaks(studies), _duplicates(studies)
    aurocs = shortcut_aurocs(studies)
    summary = {
        "rows": len(listed),
        "films": len(studies),
        "patients": len(set(studies.patients())),
        "films_without_patient_id": int((studies.table["patient_id"] == "").sum()),
        "left_out": listed.left_out_counts(),
        "by_split": _counts(studies, "split"),
        "by_source": _counts(studies, "source"),
        "patients_across_splits": int((leaks["kind"] == "patient").sum()),
        "films_across_splits": int((leaks["kind"] == "film").sum()),
        "films_with_copies": int(duplicates["copy_group"].nunique()),
        "copies_with_other_labels": int(
            (duplicates.groupby("copy_group")["labels"].nunique() > 1).sum()
        ),
        "auroc_without_the_image": aurocs,
        "shortcuts": find_shortcuts(studies, aurocs),
    }
    left_out = listed.table.loc[listed.table["left_out"] != "", ["path", "source", "left_out"]]
    return Audit(summary | {"problems": _problems(summary)}, leaks, duplicates, left_out)


def _counts(studies: Studies, column: str) -> dict[str, dict[str, Any]]:
    groups = (studies.truth == 1).groupby(studies.table[column].replace("", "none"))
    return {
        str(name): {"films": len(rows), "labels": {str(k): int(n) for k, n in rows.sum().items()}}
        for name, rows in groups
    }


def _duplicates(studies: Studies) -> pd.DataFrame:
    copies = studies.select(studies.table["copy_group"].duplicated(keep=False))
    labels = ["|".join(copies.truth.columns[row]) for row in (copies.truth == 1).to_numpy()]
    table = copies.table[["copy_group", "path", "patient_id", "source", "split"]].assign(
        labels=labels
    )
    return table.sort_values("copy_group", kind="stable")


def _problems(summary: dict[str, Any]) -> list[str]:
    counted = {
        "patients_across_splits": "patients in more than one split (leaks.csv)",
        "films_across_splits": "films with a copy in another split (leaks.csv)",
        "films_with_copies": "films that occur more than once (duplicates.csv)",
        "copies_with_other_labels": "films whose copies differ in label (duplicates.csv)",
        "films_without_patient_id": "films with no patient id, so that a leak cannot be seen",
    }
    return [
        *(f"Shortcut: {shortcut['message']}" for shortcut in summary["shortcuts"]),
        *(f"{summary[key]:,} {text}." for key, text in counted.items() if summary[key]),
        *(f"{n:,} rows left out (left_out.csv): {why}." for why, n in summary["left_out"].items()),
    ]
