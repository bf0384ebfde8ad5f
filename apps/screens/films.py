"""Every uploaded study, as a table. Streamlit's own cannot tell its order, nor keep its tick."""

import io
from typing import NamedTuple

import streamlit as st

from kit.labels import display_name
from kit.rendering import jpeg_uri
from kit.serving.predictions import write_csv
from kit.serving.predictor import OK, Cells
from kit.serving.study_output import study_columns, study_row
from kit.serving.study_reading import StudyReading
from parts import browser, own_models, visit
from parts.markup import show
from parts.study import Study, read_each

_THUMBNAIL = 64


class Line(NamedTuple):
    study: Study
    reading: StudyReading
    row: Cells  # As `kit.read --csv` writes it, but with the visitor's draft.
    thumbnail: str


def line_of(study: Study) -> Line:
    reading = study.read(reader)
    row, frontals = study_row(reading.summary()), reading.films.frontals
    if not (frontals and (film := frontals[0].film)):
        return Line(study, reading, row, "")
    step = max(1, min(film.pixels.shape) // (2 * _THUMBNAIL))
    thumbnail = jpeg_uri(film.pixels[::step, ::step], _THUMBNAIL)
    return Line(study, reading, row | {"report": study.draft(reader)}, thumbnail)


def in_order(lines: list[Line], order: str) -> list[Line]:
    """Those with an empty cell come last, whichever the direction."""

    def cell(line: Line) -> str | float:
        value = line.row.get(order.lstrip("-"))
        return value.casefold() if isinstance(value, str) else "" if value is None else value

    filled = sorted((one for one in lines if cell(one) != ""), key=cell, reverse=order[0] == "-")
    return filled + [one for one in lines if cell(one) == ""]


def sort_by_finding() -> None:
    label = st.session_state["finding"]
    visit.current().order = f"-p_{label}" if label else visit.Visit.order


mine, reader = visit.current(), own_models.reader(own_models.folders())
studies, bar = list(mine.studies.values()), st.empty()
for done in read_each(studies, reader):
    bar.progress(done / len(studies), f"Reading study {done + 1} of {len(studies)}")
bar.empty()
lines = in_order(list(map(line_of, studies)), mine.order)
rows = [line.row for line in lines]

with st.container(horizontal=True, vertical_alignment="center"):
    read = sum(row["status"] == OK for row in rows)
    st.markdown(
        f"**Studies read: {read} of {len(rows)}.** Tick one to open it. Click a heading to sort.",
        width="stretch",
    )
    # A link, because `st.switch_page` would empty the uploader.
    st.container(key="open", width="content").page_link(
        "screens/study.py", label="Open the ticked study", disabled=not mine.chosen
    )
    classifier = reader.classifier
    label = st.selectbox(
        "Sort by a finding",
        [label for label in classifier.labels if label not in classifier.not_validated],
        None,
        lambda label: display_name(label, len(classifier.labels)).capitalize(),
        key="finding",
        on_change=sort_by_finding,
        placeholder="Sort by a finding",
        label_visibility="collapsed",
        width=200,
        persist_state="session",
    )
    if st.button("Download CSV"):
        write_csv(file := io.StringIO(), study_columns(rows), rows)
        browser.save("studies.csv", file.getvalue())
show("studies", lines=lines, order=mine.order, ticked=mine.chosen, label=label)
