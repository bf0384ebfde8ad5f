"""The jobs on which we and the peers are timed, one after the other."""

import json
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.inputs import DICOM_SIZES, Inputs
from benchmarks.measure import HERE, Measured, Row, films_read, kit_command, measure
from kit.datasets.loading import load_studies
from kit.errors import KitError
from kit.labels import FINDINGS
from kit.scoring.results import METRICS_FILE

_SETUPS = USUAL, TUNED = "usual", "tuned"
READ = "read"  # Any other side of ours is a model of kit.predict.
# By kind of file: its name, and how many times fewer there are than PNG files.
_KINDS = {
    "png": ("1,024 px PNG", 1),
    "dicom": ("plain DICOM", 3),
    "jpeg2000": ("JPEG 2000 DICOM", 24),
}
_LEAST_FILMS = DICOM_SIZES  # Counts are multiples of it, so that all sides get the same mix.
_STARTS = 3
_LEAST_READ = 0.9  # A refused film can take less work than one that is read.
_LEAST_POSITIVES = 15


@dataclass
class Comparison:
    inputs: Inputs
    peers: Path
    data: Sequence[Path]
    films: int
    usual_films: int  # The usual peer is slow, so it may be given fewer.
    recipe_steps: int
    screen: str
    _starts: dict[tuple[str, str], float] = field(default_factory=dict)
    _times: dict[tuple[str, str], float] = field(default_factory=dict)

    def jobs(self) -> dict[str, Callable[[], list[Row]]]:
        """Within one run, a peer reads each folder once for all the jobs."""
        folder, films = self._folder, self.films
        return {
            "start": self._first_answer,
            "screen-png": lambda: folder(self.screen, "png", {TUNED: 2}),
            "screen-dicom": lambda: folder(self.screen, "dicom", {TUNED: 4}),
            "png": lambda: folder("chexnet", "png", {USUAL: 5, TUNED: None}),
            "dicom": lambda: folder("chexnet", "dicom", {USUAL: 3, TUNED: None}),
            "jpeg2000": lambda: folder("chexnet", "jpeg2000", {USUAL: 3, TUNED: None}),
            "reading": lambda: folder(READ, "png", {USUAL: 1.5, TUNED: None}),
            "densenet": lambda: self._network("DenseNet-121 alone", "densenet121", films // 2),
            "vit": lambda: self._network("ViT-B16 alone", "vit_b16", films // 6),
            "training": self._training,
        }

    def write_inputs(self) -> None:
        for kind in _KINDS:
            for count in {1, self._count(USUAL, kind), self._count(TUNED, kind)}:
                self._files(kind, count)

    def _first_answer(self) -> list[Row]:
        job, ours = "Start to first answer", self._start("chexnet", "png")
        return [_row(job, f"torchxrayvision, {s}", 3, ours, self._start(s, "png")) for s in _SETUPS]

    def _folder(self, side: str, kind: str, goals: dict[str, float | None]) -> list[Row]:
        """The goals are for the time a film, once each side's time for one film is taken off."""
        rows: list[Row] = []
        for setup, goal in goals.items():
            row: Row = {"job": f"{side}, {_KINDS[kind][0]}", "peer": f"torchxrayvision, {setup}"}
            paces = []
            for name, one in (("our", side), ("peer", setup)):
                start, count = self._start(one, kind), self._count(one, kind)
                if (one, kind) not in self._times:
                    self._times[one, kind] = self._run(one, self._files(kind, count))
                paces.append((self._times[one, kind] - start) / (count - 1))
                row |= {
                    f"{name}_films": count,
                    f"{name}_seconds": round(self._times[one, kind], 3),
                    f"{name}_start": round(start, 3),
                    f"{name}_ms_a_film": round(1000 * paces[-1], 2),
                }
            if row["our_films"] == row["peer_films"]:
                row["ratio"] = round(row["peer_seconds"] / row["our_seconds"], 2)
            rows.append(row | {"ratio_after_start": round(paces[1] / paces[0], 2), "goal": goal})
        return rows

    def _network(self, job: str, name: str, images: int) -> list[Row]:
        ours = measure(sys.executable, "-m", "benchmarks.network", name, max(images, 2)).report()
        theirs = self._peer("network", name, images).report()
        row = _row(job, "PyTorch, bfloat16", 2, ours["seconds"], theirs["seconds"])
        return [row | {"peer_setups": {k: round(v, 4) for k, v in theirs["setups"].items()}}]

    def _training(self) -> list[Row]:
        studies = load_studies(self.data).usable() if self.data else None
        if studies is None or not len(test := studies.in_split("test")):
            raise KitError("training needs --data with findings and a split, such as NIH's")
        table, run = self.inputs.folder / "recipe.csv", self.inputs.folder / "run"
        findings = studies.targets.filter(FINDINGS)
        studies.table[["path", "split"]].join(findings).to_csv(table, index=False)
        peer = self._peer("recipe", table, self.recipe_steps)
        theirs = peer.report()
        shutil.rmtree(run, ignore_errors=True)
        data = [word for path in self.data for word in ("--data", path)]
        ours = kit_command("train", "chexnet", *data, "--out", run)
        scored = json.loads((run / METRICS_FILE).read_bytes())["labels"]
        labels = [name for name in scored if (test.targets[name] == 1).sum() >= _LEAST_POSITIVES]
        name, scores = (
            "The PyTorch recipe",
            {"ours": {n: scored[n]["auroc"]["value"] for n in labels}},
        )
        if "aurocs" in theirs:
            scores["peer"] = theirs["aurocs"]
        else:
            name += f", extrapolated from {theirs['steps']} of {theirs['of']} steps"
        row = _row("Training", name, 2, ours.seconds, peer.seconds + theirs["remaining_seconds"])
        for side, aurocs in scores.items() if labels else ():
            row[f"{side}_auroc"] = round(statistics.mean(aurocs[n] for n in labels), 4)
        return [row | {"labels": len(labels)}]

    def _count(self, side: str, kind: str) -> int:
        films = min(self.films, self.usual_films) if side == USUAL else self.films
        return max(_LEAST_FILMS, films // _KINDS[kind][1] // _LEAST_FILMS * _LEAST_FILMS)

    def _files(self, kind: str, count: int) -> Path:
        if kind == "png":
            return self.inputs.png(count)
        return self.inputs.dicom(count, jpeg2000=kind == "jpeg2000")

    def _start(self, side: str, kind: str) -> float:
        """The median time for one film. The first run also warms the caches.

        For DICOM it is a plain one, for which both sides import their readers.
        """
        kind = "png" if kind == "png" else "dicom"
        if (side, kind) not in self._starts:
            times = [self._run(side, self._files(kind, 1)) for _ in range(_STARTS)]
            self._starts[side, kind] = statistics.median(times)
        return self._starts[side, kind]

    def _run(self, side: str, folder: Path) -> float:
        out = self.inputs.folder / "out.csv"
        out.unlink(missing_ok=True)
        for file in folder.iterdir():  # Or whichever side comes first would wait for the disk.
            file.read_bytes()
        if side in _SETUPS:
            return self._peer("findings", side, folder, out).seconds
        line = (READ, folder, "--csv") if side == READ else ("predict", side, folder, "--out")
        seconds = kit_command(*line, out).seconds
        if (read := films_read(out)) < _LEAST_READ * len(list(folder.iterdir())):
            raise KitError(f"{side} only read {read} of {folder.name}; use other --data")
        return seconds

    def _peer(self, script: str, *arguments: object) -> Measured:
        return measure(self.peers, HERE / "peers" / f"{script}.py", *arguments)


def _row(job: str, peer: str, goal: float, ours: float, theirs: float) -> Row:
    times = {"our_seconds": round(ours, 4), "peer_seconds": round(theirs, 4)}
    return {"job": job, "peer": peer, **times, "ratio": round(theirs / ours, 2), "goal": goal}
