"""Additional models. Each loads, and encodes the film, when its tab is first opened."""

import streamlit as st

from kit.datasets.patient import Patient
from kit.imaging.film import Film
from kit.labels import NORMAL, display_name
from kit.serving.findings import list_findings
from kit.serving.study import strongest_of
from kit.serving.study_reading import StudyReading
from parts import loaded, visit
from parts.markup import notice, show

_SEXES = {"": "Unknown", "F": "Female", "M": "Male"}
_VIEWS = {"": "Unknown", "PA": "PA", "AP": "AP"}


def show_model(chosen: loaded.Model, study: visit.Study, reading: StudyReading) -> None:
    model, patient = loaded.classifier(chosen), Patient()
    films = {at: outcome.film for at, outcome in enumerate(reading.films.outcomes) if outcome.film}
    each = [study.once((model, at), model.read, film) for at, film in films.items()]
    if model.takes_patient_data:
        patient = _ask_for_patient(next(iter(films.values())), model.labels, study.key)
        each = [model.with_patient(one, patient) for one in each]
    cautions = (caution for film in films.values() for caution in model.cautions(film, patient))
    for caution in dict.fromkeys(cautions):
        if caution not in reading.cautions:
            notice(caution)
    findings = list_findings(strongest_of(each), model.manifest)
    show("findings", findings=findings, chosen="", multiclass=model.manifest.multiclass)


def _ask_for_patient(film: Film, labels: list[str], key: str) -> Patient:
    """Starts from what the film's header says."""

    def choose(name: str, options: dict[str, str], first: str) -> str:
        index = list(options).index(first)
        return st.selectbox(
            name, options, index, options.__getitem__, key=f"{name}_{key}", persist_state="session"
        )

    def describe(label: str) -> str:
        return "No finding" if label == NORMAL else display_name(label, len(labels)).capitalize()

    columns = st.columns([3, 3, 3, 5])
    with columns[0]:
        sex = choose("Sex", _SEXES, film.sex)
    with columns[1]:
        view = choose("View", _VIEWS, film.view)
    # Given as state and not as a default, since a box with a default cannot be emptied.
    st.session_state.setdefault(f"age_{key}", film.age)
    age = columns[2].number_input(
        "Age",
        0.0,
        120.0,
        None,
        step=1.0,
        format="%g",
        key=f"age_{key}",
        placeholder="Unknown",
        persist_state="session",
    )
    history = columns[3].multiselect(
        "On the earliest film",
        [NORMAL, *labels],
        format_func=describe,
        key=f"history_{key}",
        placeholder="Unknown",
        persist_state="session",
    )
    return Patient(sex, view, age, "|".join(history))
