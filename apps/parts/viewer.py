"""The film, with the heat map of a finding or a fault, and the outlines of its anatomy."""

import streamlit as st

from kit.labels import display_name
from kit.rendering import jpeg_uri
from kit.serving.decisions import NOT_VALIDATED, PRESENT
from kit.serving.study_reading import StudyReading
from parts.markup import show

_SIDE = 1100


def show_film(reading: StudyReading, name: str, key: str) -> str:
    """Returns the label whose map is shown, if one is."""
    faults = {fault.name: (film, fault.heat_map) for film, fault in reading.faults}
    calls = {found.label: found.grade for found in reading.findings}
    calls |= dict.fromkeys(faults, "technical fault")

    def describe(label: str) -> str:
        grade = calls[label].replace(NOT_VALIDATED, "not assessed")
        return f"{display_name(label, len(reading.findings)).capitalize()} ({grade})"

    with st.container(horizontal=True, vertical_alignment="center", key="viewer"):
        outlined = st.toggle("Outlines", True, key=f"{key}_outlines")
        wanted = st.toggle("Heat map", bool(reading.called(PRESENT)), key=f"{key}_map")
        label = st.selectbox(
            "Heat map of",
            list(calls),
            format_func=describe,
            key=f"{key}_label",
            disabled=not wanted,
            label_visibility="collapsed",
        )
    film, heat_map = faults.get(label) or reading.heat_map(label)
    if outlined and not wanted:
        film = reading.measured_film or film
    anatomy = reading.anatomy if outlined and film is reading.measured_film else None
    pixels = heat_map.overlay(film.pixels, _SIDE) if wanted else film.pixels
    if anatomy:
        pixels = anatomy.overlay(film, _SIDE, pixels)
    # Inline, so that a film has no address that another visitor could open.
    uri, model = jpeg_uri(pixels, _SIDE), "the quality model" if label in faults else "the model"
    show("film", uri=uri, name=name, film=film, mapped=wanted, model=model, anatomy=anatomy)
    return label if wanted else ""
