"""One study: the answer first, and then its film, quality, findings, draft and other models."""

import streamlit as st

from kit.files import fingerprint
from kit.serving.manifest import ENSEMBLE
from kit.serving.predictor import OK
from parts import own_models, visit
from parts.additional_models import show_model
from parts.markup import show, show_findings
from parts.reports import show_comparison, show_draft
from parts.viewer import show_film

mine = visit.current()
names = {
    key: f"Study {number} of {len(mine.studies)}: {study.name}"
    for number, (key, study) in enumerate(mine.studies.items(), start=1)
}
shown = mine.chosen or next(iter(names))
selector = st.container()  # Always there, so that what follows keeps its place and its typing.
if len(names) > 1:
    shown = mine.chosen = selector.selectbox(
        "Study",
        list(names),
        list(names).index(shown),
        names.__getitem__,
        key=f"study_{mine.changes}",
        label_visibility="collapsed",
    )
study, reader = mine.studies[shown], own_models.reader(own_models.folders())
reading = study.read(reader)
if reading.status != OK:
    show("unread", outcomes=reading.films.outcomes)
    st.stop()

study.restore_typed()
show("answer", reading=reading)
left, right = st.columns([5, 7], gap="medium")
with left:
    # Other models and files give other findings, so the map's controls start afresh.
    version = fingerprint(reader.identity(), [given.path for given in study.inputs])
    chosen = show_film(reading, study.name, study.widget(version))
with right:
    show("quality", reading=reading, points=reader.quality.manifest.operating_points)
    additional = own_models.in_tabs()
    titles = [own_models.PURPOSES.get(name, name) for name in additional]
    findings, draft, own_report, *tabs = st.tabs(
        ["Findings", "Draft", "Your report", *titles], key="tab", on_change="rerun"
    )
    with findings:
        points = reader.classifier.manifest.operating_points
        show_findings(reading.findings, points, own_models.whose(ENSEMBLE), chosen)
    with draft:
        show_draft(study, reader)
    with own_report:
        show_comparison(study, reader)
    for name, tab in zip(additional, tabs, strict=True):
        if tab.open:
            with tab:
                show_model(name, study, reading)
