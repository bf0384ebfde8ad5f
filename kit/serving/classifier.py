"""Reads films with a bundle, without TensorFlow."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.errors import RefusedImage, SkippedImage
from kit.files import PathLike
from kit.imaging.film import LATERAL, Film
from kit.imaging.heatmap import HeatMap
from kit.imaging.preprocess import Region, prepare, to_input
from kit.imaging.reader import read_frontal
from kit.parallel import ordered_map
from kit.serving.bundle import MAIN_GRAPH, PATIENT_GRAPH, open_bundle
from kit.serving.calls import PRESENT, calibrated, make_calls
from kit.serving.runner import Runner

OK, REFUSED, SKIPPED = "ok", "refused: ", "skipped: "


@dataclass(frozen=True)
class Reading:
    labels: list[str]
    logits: np.ndarray  # From the image alone, before calibration.
    probabilities: np.ndarray
    calls: list[str]
    features: np.ndarray
    maps: np.ndarray
    region: Region
    selected: np.ndarray | None = None

    @property
    def findings(self) -> list[str]:
        pairs = zip(self.labels, self.calls, strict=True)
        return [label for label, call in pairs if call == PRESENT]

    @property
    def has_map_per_label(self) -> bool:
        return self.maps.shape[-1] > 1

    def heat_map(self, label: str) -> HeatMap:
        channel = self.labels.index(label) if self.has_map_per_label else 0
        return HeatMap(self.maps[..., channel], self.region, self.selected)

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
        self._graphs = {
            name: Runner(self.bundle.verified(graph.file).read_bytes())
            for name, graph in self.manifest.graphs.items()
        }
        self.takes_patient_data = PATIENT_GRAPH in self._graphs

    def read(self, film: Film, patient: Patient = NOTHING_KNOWN) -> Reading:
        """What `patient` leaves open is taken from the film's header."""
        square, region = prepare(film.pixels, self.manifest.preprocessing)
        outputs = self.look(square)
        probabilities, calls = self._decide(outputs["logits"], patient.or_from_header(film))
        return Reading(
            self.labels, probabilities=probabilities, calls=calls, region=region, **outputs
        )

    def look(self, square: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's raw outputs for an image that is already prepared."""
        return self._graphs[MAIN_GRAPH](to_input(square))

    def with_patient(self, reading: Reading, patient: Patient) -> Reading:
        """The same film with other patient data. The image is not looked at again."""
        probabilities, calls = self._decide(reading.logits, patient)
        return replace(reading, probabilities=probabilities, calls=calls)

    def _decide(self, logits: np.ndarray, patient: Patient) -> tuple[np.ndarray, list[str]]:
        if self.takes_patient_data:
            logits = logits + self._graphs[PATIENT_GRAPH](patient.vector(self.labels))["logits"]
        rules, exclusive = self.manifest.rules, self.manifest.exclusive
        probabilities = calibrated(logits, rules, exclusive)
        return probabilities, make_calls(probabilities, rules, exclusive)

    def feature_width(self) -> int:
        size = self.manifest.preprocessing.size
        return len(self.look(np.zeros((size, size), np.uint8))["features"])

    def read_files(
        self, inputs: Iterable[tuple[str, Patient]], also: Callable[[Outcome], None] | None = None
    ) -> Iterator[Outcome]:
        """One outcome a path, in order, on every core. `also` sees each on its worker thread."""

        def read_file(item: tuple[str, Patient]) -> Outcome:
            path, patient = item
            if patient.view == LATERAL:
                return Outcome(path, f"{SKIPPED}lateral view")
            try:
                film = read_frontal(path)
            except RefusedImage as cause:
                return Outcome(path, f"{REFUSED}{cause}")
            except SkippedImage as cause:
                return Outcome(path, f"{SKIPPED}{cause}")
            outcome = Outcome(path, OK, film, self.read(film, patient))
            if also:
                also(outcome)
            return outcome

        return ordered_map(read_file, inputs)
