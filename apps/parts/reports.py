"""The editable draft, and the comparison with the visitor's own report."""

from dataclasses import replace

import streamlit as st

from kit.serving.findings import list_findings
from kit.serving.study_output import study_page
from kit.serving.study_reader import StudyReader
from parts.markup import show
from parts.visit import Study

_BEAM, _GREEDY = "Beam search", "Greedy search"


def show_draft(study: Study, reader: StudyReader, key: str) -> None:
    reading = study.read(reader)
    search = st.radio(
        "Decoding",
        (_BEAM, _GREEDY),
        horizontal=True,
        key="search",
        disabled=reader.reporter is None,
        label_visibility="collapsed",
        persist_state="session",
    )
    draft = reading.draft
    if search == _GREEDY:
        draft = study.once((reader, "greedy"), reader.draft, reading.films, 1)
    assert draft
    text = st.text_area(
        "The draft, for you to edit",
        draft.text,
        height=220,
        key=f"draft_{key}_{search}",
        persist_state="session",
    )
    show("beside_draft", draft=draft, count=len(reading.findings))
    edited = replace(reading, draft=draft._replace(text=text))
    # The click that opens this also sends the last edit, so no download misses it.
    with st.popover("Download"):
        st.download_button("The draft as text", text, "draft.txt", on_click="ignore")
        st.download_button(
            "The reading as a page",
            lambda: study_page(edited),
            "reading.html",
            "text/html",
            on_click="ignore",
        )


def show_comparison(study: Study, reader: StudyReader) -> None:
    report = st.text_area(
        "Your report of this study",
        height=150,
        key=f"report_{study.key}",
        placeholder="Paste or type it here. It is compared with the film, finding by finding.",
        persist_state="session",
    )
    st.button("Compare")  # Leaving the box sends its text.
    if report.strip():
        images = study.once((reader, "images"), reader.images_for_fusion, study.read(reader).films)
        fused = study.once((reader, "fused", report), reader.fusion.fuse, images, report)
        show("disagreements", found=fused.disagreements, points=reader.fusion.image_points)
        with st.expander("Findings from the film and your report together"):
            findings = list_findings(fused.reading, reader.fusion.manifest)
            show("findings", findings=findings, chosen="", multiclass=False)
