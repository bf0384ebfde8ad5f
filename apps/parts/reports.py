"""The editable draft, and the comparison with the visitor's own report."""

from dataclasses import replace

import streamlit as st

from kit.errors import KitError
from kit.serving.findings import list_findings
from kit.serving.report import BEAM_WIDTH
from kit.serving.study_output import study_page
from kit.serving.study_reader import StudyReader
from kit.text.sections import sentences
from parts import browser, own_models
from parts.markup import show, show_error, show_findings
from parts.study import BEAM, GREEDY, Study

_WORDINGS = {
    BEAM: f"Weighs {BEAM_WIDTH} phrasings of each sentence (beam search)",
    GREEDY: "Takes the likeliest next word (greedy search)",
}


def show_draft(study: Study, reader: StudyReader) -> None:
    reading, box = study.read(reader), study.widget("draft")
    assert reading.draft
    st.radio(
        "Wording",
        list(_WORDINGS),
        captions=list(_WORDINGS.values()),
        horizontal=True,
        key=study.widget("wording"),
        disabled=reader.reporter is None,
        label_visibility="collapsed",
        persist_state="session",
    )
    draft = study.models_draft(reader)

    def offer() -> None:
        study.offered.append(draft)
        st.session_state[box] = draft

    if study.edit is None and st.session_state.get(box) != draft:
        offer()
    text = st.text_area("The draft, for you to edit", height=220, key=box, persist_state="session")
    with st.container(horizontal=True):
        if st.button("Download as text"):
            browser.save("draft.txt", text)
        if st.button("Download the whole reading"):
            own = [
                own_models.purpose(name) for name in reader.bundles if name in own_models.in_use()
            ]
            cautions = [f"The user's own model, not the shipped one, gave {one}." for one in own]
            edited = reading.draft._replace(text=text)
            page = study_page(replace(reading, draft=edited, cautions=cautions + reading.cautions))
            browser.save("reading.html", page)
        if study.edit is not None:
            st.button("Discard my edit", on_click=offer, key="discard")
    if study.edit is not None and draft != study.offered[-1]:
        show("newer_draft", text=draft)
    show("beside_draft", draft=reading.draft)


def show_comparison(study: Study, reader: StudyReader) -> None:
    report = st.text_area(
        "Your report of this study",
        height=150,
        key=study.widget("report"),
        placeholder="Paste or type it here. It is compared with the film, finding by finding.",
        persist_state="session",
    )
    st.button("Compare")  # Leaving the box sends its text.
    if not report.strip():
        return
    reading = study.read(reader)
    try:
        fused = study.once((reader, "compared", report), reader.compare, reading.films, report)
    except KitError as cause:
        show_error("Nothing was compared", cause)
        return
    show("comparison", fused=fused, findings=reading.findings, sentences=sentences(report))
    if not fused.unread:
        with st.expander("A second model's findings, from the film and your report together"):
            manifest = reader.fusion.manifest
            findings = list_findings(fused.reading, manifest)
            show_findings(findings, manifest.operating_points, own_models.whose("fusion"))
