"""A run's folder: what it holds, and whether a command may carry on in it."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kit.datasets.patient import Patient
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import RUN_FILE, fingerprint, write_text
from kit.serving.bundle import IN_RUN_FOLDER

RUNS = Path("runs")


def data_fingerprint(studies: Studies) -> str:
    """Changes with any film, label or split, but not with the working directory."""
    table = studies.table
    present = table.loc[table["left_out"] == "", "path"]
    files = [(os.path.realpath(p), (s := os.stat(p)).st_size, s.st_mtime_ns) for p in present]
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
    rows = pd.util.hash_pandas_object(pd.concat([facts, studies.truth], axis=1))
    return fingerprint(files, studies.labels, rows.tolist())


@dataclass(frozen=True)
class RunFolder:
    path: Path
    identity: str  # A fingerprint of the system, data, settings and starting weights.

    @property
    def bundle(self) -> Path:
        return self.path / IN_RUN_FOLDER

    @property
    def cache(self) -> Path:
        return self.path / "cache"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def is_finished(self) -> bool:
        return (
            self._state() == {"identity": self.identity, "finished": True} and self.bundle.exists()
        )

    def begin(self, overwrite: bool) -> None:
        """Keep an interrupted run's work. Any other run's is only cleared if `overwrite`."""
        state = self._state()
        if state.get("identity") == self.identity and not self.is_finished():
            return
        if not state and any(self.path.glob("[!.]*")):
            raise KitError(f"{self.path} is not empty and holds no run; choose another --out")
        has_results = self.bundle.exists() or self.checkpoints.exists()
        if has_results and not overwrite:
            raise KitError(
                f"{self.path} holds a run with other data or settings; choose another --out, or "
                "pass --overwrite"
            )
        for folder in (self.cache, self.checkpoints):
            shutil.rmtree(folder, ignore_errors=True)
        self._write_state(finished=False)

    def clear_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def finish(self) -> None:
        self.clear_cache()
        self._write_state(finished=True)

    def _state(self) -> dict[str, object]:
        file = self.path / RUN_FILE
        return json.loads(file.read_bytes()) if file.is_file() else {}

    def _write_state(self, finished: bool) -> None:
        state = {"identity": self.identity, "finished": finished}
        write_text(self.path / RUN_FILE, json.dumps(state))
