"""A run's folder: what it holds, and whether a command may carry on in it."""

import errno
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kit.datasets.patient import Patient
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import RUN_FILE, fingerprint, write_text
from kit.outputs import Kind, kind_of
from kit.serving.bundle import IN_RUN_FOLDER
from kit.training.checksums import checksums

RUNS = Path("runs")
MAKE_ROOM = "Make room, and the same command will carry on"
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def data_fingerprint(studies: Studies) -> str:
    """Changes with any film, label or split, but not when the data is moved or copied."""
    table = studies.table
    present = table.loc[table["left_out"] == "", "path"]
    files = checksums(present.tolist())
    facts = table[
        [
            "patient_id",
            "study_id",
            "source",
            "split",
            "left_out",
            "boxes",
            "report",
            *Patient._fields,
        ]
    ].astype(str)
    rows = pd.util.hash_pandas_object(pd.concat([facts, studies.targets], axis=1))
    return fingerprint(files, studies.labels, rows.tolist())


@dataclass(frozen=True)
class RunFolder:
    path: Path
    identity: str  # A fingerprint of the system, data, settings and starting weights.
    is_scratch: bool = False  # A worker's, which holds no result.

    @property
    def bundle(self) -> Path:
        return self.path / IN_RUN_FOLDER

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def folds(self) -> Path:
        return self.path / "folds"

    def of_fold(self, number: int) -> "RunFolder":
        """Each fold is a run of its own."""
        identity = fingerprint(self.identity, number)
        return RunFolder(self.folds / str(number), identity, self.is_scratch)

    def scratch_of(self, worker: int) -> "RunFolder":
        """Where a worker other than the chief keeps its cache, whether or not they share a disk."""
        path = self.path.resolve()
        return RunFolder(path.with_name(f".{path.name}-worker-{worker}"), self.identity, True)

    @contextmanager
    def explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            where = error.filename or self.path
            raise KitError(f"cannot write {where}: {error.strerror}. {MAKE_ROOM}") from error

    def is_finished(self) -> bool:
        return (
            self._state() == {"identity": self.identity, "finished": True} and self.bundle.exists()
        )

    def begin(self, overwrite: bool) -> None:
        """Carry on with an interrupted run. Any run's work is cleared only if `overwrite`."""
        state = self._state()
        if state.get("identity") == self.identity and not overwrite:
            return
        if not state and any(self.path.glob("[!.]*")):
            raise KitError(f"{self.path} is not empty and holds no run; choose another --out")
        has_results = any(map(Path.exists, (self.bundle, self.checkpoints, self.folds)))
        if has_results and not (overwrite or self.is_scratch):
            raise KitError(
                f"{self.path} holds a run with other data or settings, or of another version of "
                "the kit; choose another --out, or pass --overwrite to start again"
            )
        # Half-cleared checkpoints must not pass for either run's.
        write_text(self.path / RUN_FILE, json.dumps({"identity": None}))
        for folder in (self.cache, self.checkpoints, self.folds):
            shutil.rmtree(folder, ignore_errors=True)
        self._write_state(finished=False)

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def finish(self) -> None:
        self.clear_cache()
        self._write_state(finished=True)

    def _state(self) -> dict[str, object]:
        file = self.path / RUN_FILE
        return json.loads(file.read_bytes()) if kind_of(file) is Kind.RUN else {}

    def _write_state(self, finished: bool) -> None:
        state = {"identity": self.identity, "finished": finished}
        write_text(self.path / RUN_FILE, json.dumps(state))
