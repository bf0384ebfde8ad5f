"""What belongs to one visitor: their studies, their choice of models, and their results."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from kit.datasets.inputs import Input
from kit.files import fingerprint, sha256
from kit.imaging.isolation import start_worker
from kit.imaging.sample import sample_film
from kit.serving.bundle import MANIFEST_FILE, open_bundle
from kit.serving.study import group_studies
from kit.serving.study_reader import StudyReader
from kit.serving.study_reading import StudyReading
from parts import loaded

SECOND_OPINIONS = ("vit14", "vit8")
SHOWN_STUDY = "shown_study"  # The key of the study's selector.

Result = TypeVar("Result")


@dataclass
class Study:
    key: str
    inputs: list[Input]
    results: dict[Hashable, Future[Any]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        more = len(self.inputs) - 1
        return self.inputs[0].path + (f" and {more} more" if more else "")

    def once(self, name: Hashable, function: Callable[..., Result], *arguments: object) -> Result:
        """A click that interrupts the script does not lose the work: the future is kept."""
        if name not in self.results:
            self.results[name] = loaded.THREADS.submit(function, *arguments)
        return self.results[name].result()

    def read(self, reader: StudyReader) -> StudyReading:
        return self.once((reader, "reading"), reader.read, self.inputs)


def receive(uploads: Sequence[UploadedFile]) -> None:
    """Group the uploads into studies. A removed file's results go with it."""
    state, ids = st.session_state, [upload.file_id for upload in uploads]
    if state.get("upload_ids") == ids:
        return
    earlier = {study.key: study for study in state.get("studies", ())}
    inputs = [Input(upload.name, content=upload.getvalue()) for upload in uploads]
    groups = {fingerprint([ids[at] for at in group]): group for group in group_studies(inputs)}
    found = [
        earlier.get(key) or Study(key, [inputs[at] for at in group])
        for key, group in groups.items()
    ]
    found = found or [_sample()]
    newest = next((at for at, study in enumerate(found) if study.key not in earlier), 0)
    state.update({"studies": found, SHOWN_STUDY: newest, "upload_ids": ids})


def studies() -> list[Study]:
    return st.session_state["studies"]


def own_models() -> dict[str, str]:
    """By system, the folders that stand in for the shipped models."""
    return st.session_state.setdefault("own_models", {})


def model(system: str) -> loaded.Model:
    path = own_models().get(system, system)
    return loaded.Model(path, sha256(open_bundle(path).folder / MANIFEST_FILE))


def reader() -> StudyReader:
    own = sorted(set(own_models()) - set(SECOND_OPINIONS))
    return loaded.reader(tuple(map(model, own)))


def _sample() -> Study:
    start_worker()  # The decoder starts while the models load.
    return Study("sample", [Input("Sample film", content=sample_film().read_bytes())])
