"""Reads films with a bundle, without TensorFlow."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import cv2
import numpy as np

from kit.datasets.inputs import Input
from kit.datasets.patient import NOTHING_KNOWN, UNKNOWN, Patient
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.film import Film
from kit.imaging.preprocess import Region, resize, to_input, to_square, trim
from kit.labels import ABNORMAL
from kit.serving.anatomy import LIMIT, Segmenter
from kit.serving.bundle import (
    ENCODER_FOLDER,
    MAIN_GRAPH,
    PATIENT_GRAPH,
    Bundle,
    find_bundle_folder,
    open_bundle,
    shipped,
)
from kit.serving.decisions import OperatingPoint, abnormality_logit, calibrated, decide
from kit.serving.predictor import Cells, Predictor, Reading, probability_cells

Outputs = dict[str, np.ndarray]

_FIELDS = {"grid": "feature_map", "maps": "activation_maps"}  # By the names that graphs store.
FURTHER_LOGITS = "further_logits"  # An output: of targets that were learned, and are not served.
# In a manifest's `details`:
PATIENT_THRESHOLDS = "patient_thresholds"  # By kind of patient data, then by label.
FURTHER_TARGETS = "further_targets"  # The names of the graph's further logits.
PARTNERS = "partners"  # The graphs that an ensemble averages with its main one, and their sizes.
RATIO = "ratio_weight"  # How much the cardiothoracic ratio adds to cardiomegaly's logit.


class Classifier(Predictor):
    encoder: "Classifier"

    def __init__(self, model: PathLike) -> None:
        super().__init__(model)
        if MAIN_GRAPH not in self.manifest.graphs:
            raise KitError(f"{model} is a {self.manifest.system} model; this needs a classifier")
        self.encoder = self
        self._graphs = {name: self.bundle.graph(name) for name in self.manifest.graphs}
        self.takes_patient_data = PATIENT_GRAPH in self._graphs
        self.further_targets: list[str] = self.manifest.details.get(FURTHER_TARGETS, [])
        self.partners: dict[str, int] = self.manifest.details.get(PARTNERS, {})
        self._segmenter = Segmenter() if RATIO in self.manifest.details else None
        self.checksum = self.manifest.checksums[self.manifest.graphs[MAIN_GRAPH].file]

    def read(self, film: Film, patient: Patient = NOTHING_KNOWN) -> Reading:
        """What `patient` leaves open is taken from the film's header."""
        image, region, main = self._encode(film)
        averaged = self._averaged(image, main)
        outputs: dict[str, Any] = {_FIELDS.get(name, name): averaged[name] for name in averaged}
        if self._segmenter and (ratio := self._segmenter.read(film).ratio):
            evidence = self.manifest.details[RATIO] * (ratio - LIMIT)
            outputs["logits"] = outputs["logits"] + evidence * np.isin(self.labels, "cardiomegaly")
        probabilities, calls = self.decide(outputs["logits"], patient.or_from_header(film))
        reading = Reading(
            self.labels, probabilities=probabilities, calls=calls, region=region, **outputs
        )
        if not (point := self.manifest.abnormality):
            return reading
        score = calibrated(self.abnormality_logit(reading), [point], multiclass=False).item()
        return replace(reading, abnormality=float(f"{score:.6g}"))

    def feature_map(self, film: Film) -> np.ndarray:
        """The main graph's, for which an ensemble's other graphs need not run."""
        return self._encode(film)[2]["grid"]

    def _encode(self, film: Film) -> tuple[np.ndarray, Region, Outputs]:
        steps = self.manifest.preprocessing

        def encode() -> tuple[np.ndarray, Region, Outputs]:
            pixels, region = trim(film, steps)
            image = to_square(pixels, steps)
            return image, region, self.forward_main(image)

        return film.once((self.checksum, steps), encode)

    def abnormality_logit(self, reading: Reading) -> np.ndarray:
        abnormal = self.by_further_target(reading.further_logits).get(ABNORMAL)
        return abnormality_logit(reading.logits, abnormal)

    def by_further_target(self, logits: np.ndarray | None) -> dict[str, Any]:
        return dict(zip(self.further_targets, () if logits is None else logits, strict=True))

    def predict(self, film: Film, given: Input) -> tuple[Reading, Cells]:
        reading = self.read(film, given.patient)
        return reading, probability_cells(reading)

    def forward(self, image: np.ndarray) -> Outputs:
        """The raw outputs for an image that is already prepared."""
        return self._averaged(image, self.forward_main(image))

    def forward_main(self, image: np.ndarray) -> Outputs:
        return self._graphs[MAIN_GRAPH](to_input(image))

    def _averaged(self, image: np.ndarray, main: Outputs) -> Outputs:
        if not self.partners:
            return main
        each = [dict(main)]
        each += [self._graphs[n](to_input(resize(image, s, s))) for n, s in self.partners.items()]
        finest = max(outputs["maps"].shape[:2] for outputs in each)
        for outputs in each:
            outputs["maps"] = np.atleast_3d(cv2.resize(outputs["maps"], finest))
        averaged = main.keys() & {"logits", FURTHER_LOGITS, "maps"}
        means = {name: np.mean([outputs[name] for outputs in each], axis=0) for name in averaged}
        return main | means | {"main_logits": main["logits"]}

    def with_patient(self, reading: Reading, patient: Patient) -> Reading:
        """The same film with other patient data. The image is not looked at again."""
        probabilities, calls = self.decide(reading.logits, patient)
        return replace(reading, probabilities=probabilities, calls=calls)

    def decide(
        self, logits: np.ndarray, patient: Patient, points: Sequence[OperatingPoint] = ()
    ) -> tuple[np.ndarray, list[str]]:
        """The probabilities and calls for an image's logits, by default at the bundle's points."""
        points, multiclass = points or self.manifest.operating_points, self.manifest.multiclass
        probabilities = judged = calibrated(logits, points, multiclass)
        if self.takes_patient_data:
            vector = patient.vector(self.labels)
            by_kind, kind = self.manifest.details.get(PATIENT_THRESHOLDS), kind_of_data(vector)
            # A quantised graph adds a little even for no data, which would miss the thresholds.
            if kind or by_kind is None:
                logits = logits + self._graphs[PATIENT_GRAPH](vector)["logits"]
                probabilities = calibrated(logits, points, multiclass)
            # An older bundle has one pair of thresholds, whatever is given.
            fitted = {} if by_kind is None else by_kind.get(kind)
            if fitted is not None:  # Otherwise the image alone decides.
                points = [point.model_copy(update=fitted.get(point.label)) for point in points]
                judged = probabilities
        return probabilities, decide(judged, points, multiclass)


def kind_of_data(vector: np.ndarray) -> str:
    """The fields that a patient vector gives, such as `sex+age`; empty for a bare image."""
    given = *(vector[:3] != UNKNOWN), vector[3:].any()
    return "+".join(compress(Patient._fields, given))


def base_model_of(bundle: Bundle) -> PathLike:
    """The classifier that `bundle` was trained with: its own copy, or else the shipped one.

    A copy of the shipped models' folder keeps its own, whatever is shipped later.
    """
    needed, copy = bundle.manifest.base_model, bundle.folder / ENCODER_FOLDER
    assert needed
    if copy.is_dir():
        return copy
    beside = find_bundle_folder(bundle.folder.parent / needed.name)
    is_needed = beside and needed.sha256 in open_bundle(beside).manifest.checksums.values()
    return beside if beside and is_needed else shipped(needed.name)


def open_encoder(bundle: Bundle, given: Classifier | PathLike | None = None) -> Classifier:
    """The classifier that `bundle` is based on. One that is given may be recalibrated."""
    needed, source = bundle.manifest.base_model, given or base_model_of(bundle)
    assert needed
    encoder = source if isinstance(source, Classifier) else Classifier(source)
    if encoder.checksum != needed.sha256:
        raise KitError(
            f"{bundle.folder} was trained on another {needed.name} than {encoder.bundle.folder}: "
            f"it needs the graph with checksum {needed.sha256[:12]}"
        )
    return encoder
