"""What belongs to one visitor. A study is known by its key, never by its place in a list."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, count

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from kit.datasets.identity import study_of
from kit.datasets.inputs import Input
from kit.files import fingerprint
from kit.imaging.isolation import start_worker
from kit.imaging.reader import read_ids
from kit.imaging.sample import sample_film
from kit.parallel import ordered_map
from parts.study import Study

MAX_FILES, MAX_BYTES = 200, 4 * 10**9
LIMIT = (
    f"The app holds up to {MAX_FILES} files, of {MAX_BYTES / 10**9:g} GB in all. Remove some, or "
    "reload the page to start afresh. For an archive, run: python -m kit.read FOLDER --csv FILE"
)


@dataclass
class Visit:
    files: dict[str, Input] = field(default_factory=dict)  # By the upload's id.
    studies: dict[str, Study] = field(default_factory=dict)  # By key, in the order of upload.
    chosen: str = ""  # The study that is ticked in the table, and open on the study screen.
    order: str = "-priority"  # The table's column, after a minus if it falls.
    changes: int = 0  # Of `studies` and `chosen`: a widget that lists them then starts afresh.

    @property
    def room(self) -> tuple[int, int]:
        """For more files, and for their bytes."""
        size = sum(len(given.source) for given in self.files.values())
        return MAX_FILES - len(self.files), MAX_BYTES - size

    def choose(self, key: str) -> None:
        self.chosen = key if key in self.studies else ""
        self.changes += 1

    def keep_typed(self, message: str) -> None:
        """`message` is a text box's key, a space, and its text."""
        box, _, text = message.partition(" ")
        if study := self.studies.get(box.partition("_")[0]):
            study.typed[box] = text

    def receive(self, uploads: Sequence[UploadedFile], keep_choice: bool) -> int:
        """Returns how many of the uploads are left unread, because they are over the limit."""
        kept = {u.file_id: self.files[u.file_id] for u in uploads if u.file_id in self.files}
        new = [upload for upload in uploads if upload.file_id not in kept]
        is_over = len(uploads) > MAX_FILES or sum(upload.size for upload in uploads) > MAX_BYTES
        added = {} if is_over else _as_inputs(new, {given.path for given in kept.values()})
        if added or len(kept) < len(self.files) or not self.studies:
            self._group(kept | added)
            newest = next((given.study for given in added.values()), self.chosen)
            self.choose(self.chosen if keep_choice else newest)
        return len(new) - len(added)

    def _group(self, files: dict[str, Input]) -> None:
        groups = defaultdict(list)
        for given in files.values() or [_sample()]:
            groups[given.study].append(given)
        gone = tuple(study.widget("") for key, study in self.studies.items() if key not in groups)
        for name in [name for name in st.session_state if str(name).startswith(gone)]:
            del st.session_state[name]
        self.files = files
        self.studies = {key: self.studies.get(key) or Study(key) for key in groups}
        for key, inputs in groups.items():
            self.studies[key].hold(inputs)


def current() -> Visit:
    return st.session_state.setdefault("visit", Visit())


def _as_inputs(uploads: Sequence[UploadedFile], taken: set[str]) -> dict[str, Input]:
    """Each gets its study's key, and a name that no other file has."""
    inputs, contents = {}, [upload.getvalue() for upload in uploads]
    for upload, content, ids in zip(
        uploads, contents, ordered_map(read_ids, contents), strict=True
    ):
        names = chain([upload.name], (f"{upload.name} ({number})" for number in count(2)))
        taken.add(name := next(name for name in names if name not in taken))
        study = fingerprint(study_of(ids) or upload.file_id)
        inputs[upload.file_id] = Input(name, study=study, content=content)
    return inputs


def _sample() -> Input:
    start_worker()  # The decoder starts while the models load.
    return Input("Sample film", study="sample", content=sample_film().read_bytes())
