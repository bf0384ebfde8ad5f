"""Additional models. Each loads, and encodes the film, when its tab is first opened."""

import streamlit as st

from kit.datasets.patient import Patient
from kit.imaging.film import Film
from kit.labels import NORMAL, display_name
from kit.serving.classifier import PATIENT_THRESHOLDS, Classifier, kind_of_data
from kit.serving.decisions import OperatingPoint
from kit.serving.findings import list_findings
from kit.serving.study import strongest_of
from kit.serving.study_reading import StudyReading
from parts import loaded, own_models
from parts.markup import notice, show_findings
from parts.study import Study

_SEXES = {"": "Unknown", "F": "Female", "M": "Male"}
_VIEWS = {"": "Unknown", "PA": "PA", "AP": "AP"}


def show_model(name: str, study: Study, reading: StudyReading) -> None:
    model, patient = loaded.classifier(own_models.model(name, own_models.folders())), Patient()
    films = {at: outcome.film for at, outcome in enumerate(reading.films.outcomes) if outcome.film}
    each = [study.once((model, at), model.read, film) for at, film in films.items()]
    if model.takes_patient_data:
        patient = _ask_for_patient(next(iter(films.values())), model.labels, study)
        each = [model.with_patient(one, patient) for one in each]
    cautions = (caution for film in films.values() for caution in model.cautions(film, patient))
    for caution in dict.fromkeys(cautions):
        if caution not in reading.cautions:
            notice(caution)
    findings = list_findings(strongest_of(each), model.manifest)
    points, multiclass = _deciding_points(model, patient), model.manifest.multiclass
    show_findings(findings, points, own_models.whose(name), multiclass=multiclass)
    if not (points or multiclass):
        notice("No thresholds were fitted for such patient data, so the film alone sets the calls.")


def _deciding_points(model: Classifier, patient: Patient) -> list[OperatingPoint]:
    """Empty if the calls do not follow from the probabilities that are shown."""
    points = [] if model.manifest.multiclass else model.manifest.operating_points
    by_kind = model.manifest.details.get(PATIENT_THRESHOLDS)
    if not (by_kind and (kind := kind_of_data(patient.vector(model.labels)))):
        return points
    return [p.model_copy(update=by_kind[kind].get(p.label)) for p in points if kind in by_kind]


def _ask_for_patient(film: Film, labels: list[str], study: Study) -> Patient:
    """Starts from what the film's header says."""

    def choose(name: str, options: dict[str, str], first: str) -> str:
        index = list(options).index(first)
        return st.selectbox(
            name,
            options,
            index,
            options.__getitem__,
            key=study.widget(name),
            persist_state="session",
        )

    def describe(label: str) -> str:
        return "No finding" if label == NORMAL else display_name(label, len(labels)).capitalize()

    columns = st.columns([3, 3, 3, 5])
    with columns[0]:
        sex = choose("Sex", _SEXES, film.sex)
    with columns[1]:
        view = choose("View", _VIEWS, film.view)
    # Given as state and not as a default, since a box with a default cannot be emptied.
    st.session_state.setdefault(study.widget("age"), film.age)
    age = columns[2].number_input(
        "Age",
        0.0,
        120.0,
        None,
        step=1.0,
        format="%g",
        key=study.widget("age"),
        placeholder="Unknown",
        persist_state="session",
    )
    history = columns[3].multiselect(
        "Found on their first film",
        [NORMAL, *labels],
        format_func=describe,
        key=study.widget("history"),
        placeholder="Unknown",
        persist_state="session",
    )
    return Patient(sex, view, age, "|".join(history))
