"""What every served system does: files in, and one outcome a file out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from kit.datasets.inputs import Input
from kit.datasets.patient import NOTHING_KNOWN, Patient
from kit.errors import KitError, RefusedImage, SkippedImage
from kit.files import PathLike
from kit.imaging.film import LATERAL, Film
from kit.imaging.heatmap import HeatMap
from kit.imaging.preprocess import Region
from kit.imaging.reader import read_frontal
from kit.outputs import Output
from kit.parallel import FILMS_AHEAD, ordered_map
from kit.serving.bundle import open_bundle, shipped, shipped_models
from kit.serving.decisions import PRESENT
from kit.serving.manifest import Manifest

OK, REFUSED, SKIPPED = "ok", "refused: ", "skipped: "
LATERAL_VIEW = "lateral view"
NO_HEAT_MAPS = "a model of system custom has no heat maps"
_LEAST_SIDE = 128  # Of the smallest films that the shipped models learned from.
_INFANT_BELOW = 2

Cells = dict[str, Any]  # Part of a row of the predictions table.


@dataclass(frozen=True)
class Reading:
    labels: list[str]
    logits: np.ndarray  # From the image alone, before calibration.
    probabilities: np.ndarray
    calls: list[str]
    features: np.ndarray
    region: Region
    activation_maps: np.ndarray | None = None  # A user's own Keras model has none.
    selected: np.ndarray | None = None
    feature_map: np.ndarray | None = None  # A CNN's last feature map.
    abnormality: float | None = None  # The probability that the film shows anything.
    further_logits: np.ndarray | None = None  # Of targets that were learned, and are not served.
    main_logits: np.ndarray | None = None  # In an ensemble, those of the main graph alone.

    @property
    def findings(self) -> list[str]:
        pairs = zip(self.labels, self.calls, strict=True)
        return [label for label, call in pairs if call == PRESENT]

    @property
    def called(self) -> dict[str, str]:
        return dict(zip(self.labels, self.calls, strict=True))

    @property
    def has_map_per_label(self) -> bool:
        return self.activation_maps is not None and self.activation_maps.shape[-1] > 1

    def heat_map(self, label: str) -> HeatMap:
        if self.activation_maps is None:
            raise KitError(NO_HEAT_MAPS)
        channel = self.labels.index(label) if self.has_map_per_label else 0
        return HeatMap(self.activation_maps[..., channel], self.region, self.selected)

    def mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Of a predictor that `gives_masks`."""
        raise NotImplementedError

    def most_likely(self) -> str:
        return self.labels[int(self.probabilities.argmax())]


@dataclass(frozen=True)
class Outcome:
    """What became of one file. Only an `ok` one has a film, a reading and cells."""

    path: str
    status: str
    film: Film | None = None
    reading: Reading | None = None
    cells: Cells = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    patient: Patient = NOTHING_KNOWN

    @classmethod
    def unread(cls, path: str, cause: KitError) -> "Outcome":
        return cls(path, f"{SKIPPED if isinstance(cause, SkippedImage) else REFUSED}{cause}")

    def row(self) -> Cells:
        own = self.cells.get("cautions", "").split("|")
        cautions = "|".join(dict.fromkeys(filter(None, (*self.cautions, *own))))
        return {"path": self.path, "status": self.status, **self.cells, "cautions": cautions}


Also = Callable[[Outcome], None] | None
# Gives cautions, or raises `RefusedImage` if a film is to get no result.
Check = Callable[[Film], list[str]]


class Predictor(ABC):
    """Safe to share between threads."""

    encoder: "Predictor"  # What encodes the film: itself, or the classifier that it is based on.
    gate: Check | None = None
    takes_patient_data = gives_masks = False

    def __init__(self, model: PathLike) -> None:
        self.bundle = open_bundle(model)
        self.manifest = self.bundle.manifest
        self.labels = self.manifest.labels

    @property
    def columns(self) -> list[str]:
        """Those between `status` and `cautions`."""
        ordering = ["abnormality"] if self.manifest.abnormality else []
        return [*(f"p_{label}" for label in self.labels), "findings", *ordering]

    @property
    def not_validated(self) -> list[str]:
        """The labels that are scored, but never called."""
        points = self.manifest.operating_points or self.encoder.manifest.operating_points
        return [point.label for point in points if not point.validated]

    def cautions(self, film: Film, patient: Patient) -> list[str]:
        """What limits this model's result for this film."""
        limits = _age_cautions(patient.or_from_header(film).age, film.may_be_infant, *self._ages)
        if film.body_part:
            limits.append(f"The header says that the body part is {film.body_part}, not the chest.")
        if min(film.full_shape) < min(_LEAST_SIDE, self.manifest.preprocessing.size):
            height, width = film.full_shape
            limits.append(f"The picture is very small, {width} x {height} px.")
        found = [f"{limit} The findings may not hold." for limit in limits]
        return synthetic_cautions([self.manifest, self.encoder.manifest]) + found

    @cached_property
    def _ages(self) -> tuple[Sequence[int] | None, str]:
        """The least and the greatest in training, if they are recorded, and whose they are."""
        for manifest in (self.manifest, self.encoder.manifest):
            if "ages" in manifest.details:
                return manifest.details["ages"], "the model"
        origin = self.encoder.manifest.origin
        if origin.kind == "bundle" and origin.name in shipped_models():
            parent = open_bundle(shipped(origin.name)).manifest
            if origin.sha256 in parent.checksums.values():
                return parent.details.get("ages"), f"the {origin.name} behind this model"
        return None, ""

    def identity(self) -> object:
        """Changes with anything of the bundle that could change a result."""
        manifest = self.manifest
        points = [*manifest.operating_points, *filter(None, [manifest.abnormality])]
        return manifest.checksums, points, manifest.preprocessing

    @abstractmethod
    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        """May raise `RefusedImage` or `SkippedImage`."""

    def read_files(
        self, inputs: Sequence[Input], also: Also = None, first: int = 0
    ) -> Iterator[Outcome]:
        """One outcome an input from `first` on, in order. `also` sees each on its worker thread."""

        def read_file(given: Input) -> Outcome:
            try:
                if given.patient.view == LATERAL:
                    raise SkippedImage(LATERAL_VIEW)
                film = read_frontal(given.source, self.manifest.preprocessing.least_side).shared()
                cautions = self.gate(film) if self.gate else []
                reading, cells = self.predict(film, given)
            except (RefusedImage, SkippedImage) as cause:
                return Outcome.unread(given.path, cause)
            cautions += self.cautions(film, given.patient)
            outcome = Outcome(given.path, OK, film, reading, cells, cautions)
            if also:
                also(outcome)
            return outcome

        return ordered_map(read_file, inputs[first:], FILMS_AHEAD)

    def side_files(self, out: PathLike) -> list[Output]:
        """What `summarise` writes."""
        return []

    def summarise(self, rows: Iterator[Cells], out: PathLike) -> None:  # noqa: B027
        """Write anything that belongs beside the finished table `out`."""


def probability_cells(reading: Reading) -> Cells:
    pairs = zip(reading.labels, reading.probabilities, strict=True)
    scores = {f"p_{label}": float(f"{probability:.6g}") for label, probability in pairs}
    if reading.abnormality is not None:
        scores["abnormality"] = reading.abnormality
    return scores | {"findings": "|".join(reading.findings)}


def synthetic_cautions(manifests: Iterable[Manifest]) -> list[str]:
    systems = dict.fromkeys(manifest.system for manifest in manifests if manifest.synthetic)
    return [f"The {s} model was fitted to synthetic phantoms, not to real films." for s in systems]


def _age_cautions(
    age: float | None, may_be_infant: bool, ages: Sequence[int] | None, model: str
) -> list[str]:
    if age is not None:
        subject = "The patient is"
    elif may_be_infant:
        age, subject = 0, "The header's age is 0, which means unknown or an infant, who is"
    else:
        return []
    if ages and (age < ages[0] or age >= ages[1] + 1):
        return [
            f"{subject} outside the ages that {model} learned from, {ages[0]} to {ages[1]} years."
        ]
    if not ages and age < _INFANT_BELOW:
        return [f"{subject} under {_INFANT_BELOW}, and the model's training ages are not recorded."]
    return []
