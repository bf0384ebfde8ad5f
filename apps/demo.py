"""Read one film with a shipped model: `streamlit run apps/demo.py`."""

import sys
from pathlib import Path

import pandas as pd
import streamlit as st

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that a plain checkout runs it.

from kit import NOT_A_DEVICE
from kit.errors import KitError
from kit.imaging.reader import read_frontal
from kit.imaging.sample import sample_film
from kit.labels import display_name
from kit.serving.bundle import CARD_FILE, shipped_models
from kit.serving.classifier import Classifier

FIRST_MODEL = "vit8"
SHOWN_SIDE = 900


@st.cache_resource(show_spinner="Loading the model")
def load(name: str) -> Classifier:
    return Classifier(name)


def main() -> None:
    st.set_page_config("CXR Kit", layout="wide")
    st.title("CXR Kit")
    st.caption(f"{NOT_A_DEVICE} The models know a short list of findings and cannot clear a film.")
    picture, results = st.columns([4, 5], gap="large")
    upload = picture.file_uploader("A frontal chest film: PNG, JPEG, TIFF, BMP or DICOM")
    names = sorted(shipped_models(), key=lambda name: name != FIRST_MODEL)
    classifier = load(results.radio("Model", names, horizontal=True))

    source = upload.file_id if upload else "sample"
    if st.session_state.get("source") != source:
        try:
            film = read_frontal(upload.getvalue() if upload else sample_film())
        except KitError as cause:
            picture.error(f"This file was not read: {cause}.")
            return
        st.session_state.update(source=source, film=film, readings={})
    film, readings = st.session_state["film"], st.session_state["readings"]
    if classifier.manifest.system not in readings:
        readings[classifier.manifest.system] = classifier.read(film)
    reading = readings[classifier.manifest.system]

    table = pd.DataFrame(
        {
            "Label": [display_name(label, len(reading.labels)) for label in reading.labels],
            "Probability": reading.probabilities,
            "Call": reading.calls,
        },
        index=reading.labels,
    ).sort_values("Probability", ascending=False)
    bar = st.column_config.ProgressColumn(format="%.3f", min_value=0, max_value=1)
    results.dataframe(table, hide_index=True, height="content", column_config={"Probability": bar})
    results.caption("A label that is not validated has too little evidence behind it to be called.")

    label = reading.most_likely()
    if reading.has_map_per_label:
        label = results.selectbox("Heat map for", table.index, format_func=table["Label"].get)
    shown = reading.heat_map(label).overlay(film.pixels, SHOWN_SIDE)
    caption = "Your film" if upload else "The sample film"
    picture.image(shown if results.toggle("Show the heat map") else film.pixels, caption)
    with st.expander("Model card"):
        st.markdown((classifier.bundle.folder / CARD_FILE).read_text(encoding="utf-8"))


main()
