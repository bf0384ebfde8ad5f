"""Reads films with a bundle, without TensorFlow."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from kit.errors import RefusedImage, SkippedImage
from kit.files import PathLike
from kit.imaging.film import Film
from kit.imaging.heatmap import HeatMap
from kit.imaging.preprocess import Region, prepare, to_input
from kit.imaging.reader import read_frontal
from kit.parallel import ordered_map
from kit.serving.bundle import MAIN_GRAPH, open_bundle
from kit.serving.calls import PRESENT, calibrated, make_calls
from kit.serving.runner import Runner

OK, REFUSED, SKIPPED = "ok", "refused: ", "skipped: "


@dataclass(frozen=True)
class Reading:
    labels: list[str]
    logits: np.ndarray
    probabilities: np.ndarray
    calls: list[str]
    features: np.ndarray
    maps: np.ndarray
    region: Region

    @property
    def findings(self) -> list[str]:
        pairs = zip(self.labels, self.calls, strict=True)
        return [label for label, call in pairs if call == PRESENT]

    @property
    def has_map_per_label(self) -> bool:
        return self.maps.shape[-1] > 1

    def heat_map(self, label: str) -> HeatMap:
        channel = self.labels.index(label) if self.has_map_per_label else 0
        return HeatMap(self.maps[..., channel], self.region)

    def most_likely(self) -> str:
        return self.labels[int(self.probabilities.argmax())]


@dataclass(frozen=True)
class Outcome:
    """What became of one file. Only an `ok` one has a film and a reading."""

    path: str
    status: str
    film: Film | None = None
    reading: Reading | None = None


class Classifier:
    """Safe to share between threads."""

    def __init__(self, model: PathLike) -> None:
        self.bundle = open_bundle(model)
        self.manifest = self.bundle.manifest
        self.labels = self.manifest.labels
        graph = self.bundle.verified(self.manifest.graphs[MAIN_GRAPH].file)
        self._run = Runner(graph.read_bytes())

    def read(self, film: Film) -> Reading:
        rules, exclusive = self.manifest.rules, self.manifest.exclusive
        square, region = prepare(film.pixels, self.manifest.preprocessing)
        outputs = self._run(to_input(square))
        probabilities = calibrated(outputs["logits"], rules, exclusive)
        calls = make_calls(probabilities, rules, exclusive)
        return Reading(
            self.labels, probabilities=probabilities, calls=calls, region=region, **outputs
        )

    def feature_width(self) -> int:
        size = self.manifest.preprocessing.size
        return len(self._run(np.zeros((size, size, 1), np.float32))["features"])

    def read_files(
        self, paths: Iterable[str], also: Callable[[Outcome], None] | None = None
    ) -> Iterator[Outcome]:
        """One outcome a path, in order, on every core. `also` sees each on its worker thread."""

        def read_file(path: str) -> Outcome:
            try:
                film = read_frontal(path)
            except RefusedImage as cause:
                return Outcome(path, f"{REFUSED}{cause}")
            except SkippedImage as cause:
                return Outcome(path, f"{SKIPPED}{cause}")
            outcome = Outcome(path, OK, film, self.read(film))
            if also:
                also(outcome)
            return outcome

        return ordered_map(read_file, paths)
