"""What all visitors share: the loaded models, and the threads that run them. It holds no film."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import streamlit as st

from kit.parallel import core_count
from kit.serving.classifier import Classifier
from kit.serving.study_reader import StudyReader

_KEPT = 6

THREADS = ThreadPoolExecutor(max(2, core_count()))  # However many visitors there are.
AHEAD = 2 * max(2, core_count())  # Studies that one visitor may have waiting for those.


class Model(NamedTuple):
    path: str
    version: str  # Changes when the folder is trained or calibrated again.


@st.cache_resource(show_spinner="Loading the models", max_entries=_KEPT)
def reader(own: tuple[Model, ...], allowance: float) -> StudyReader:
    return StudyReader([model.path for model in own], allowance)


@st.cache_resource(show_spinner="Loading the model", max_entries=_KEPT)
def classifier(model: Model) -> Classifier:
    return Classifier(model.path)
