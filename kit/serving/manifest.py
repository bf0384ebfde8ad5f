"""The contents of a bundle's `bundle.json`. `docs/bundles.md` describes each field."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from kit.datasets.credits import SYNTHETIC_SOURCE
from kit.imaging.preprocess import Preprocessing
from kit.serving.decisions import OperatingPoint

FORMAT_VERSION = 2
ENSEMBLE = "ensemble"  # The system, and the shipped model, that averages several classifiers.
AS_SHIPPED = ("shipped_as", "commands")  # In `details`: its name, and what made it.
_STORED_AS = {"multiclass": "exclusive", "operating_points": "rules", "base_model": "stands_on"}


class WeightsSource(BaseModel):
    """Weights that training started from, or learned from."""

    kind: Literal["random", "hub", "folder", "bundle", "chexnet_h5"]
    name: str = ""
    sha256: str = ""
    sources: list[str] = []  # The data behind a bundle.


class Graph(BaseModel):
    file: str
    precision: str
    difference_from_float: float


class Source(BaseModel):
    name: str
    terms: str
    films: dict[str, int]  # By split.
    positives: dict[str, int]  # By label, in `train` and `val`.


class Calibration(BaseModel):
    sources: list[str]
    films: int
    specificity: float
    sensitivity: float
    not_refitted: list[str] = []  # Labels that a site's data did not have.


class Manifest(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: _STORED_AS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    format_version: int = FORMAT_VERSION
    system: str
    preset: str
    settings: dict[str, Any]
    multiclass: bool = False
    preprocessing: Preprocessing
    operating_points: list[OperatingPoint] = []
    abnormality: OperatingPoint | None = None  # It has no thresholds: it only orders films.
    calibration: Calibration | None = None
    graphs: dict[str, Graph]
    origin: WeightsSource
    teachers: list[WeightsSource] = []
    # The bundle whose graph encodes the film for this one.
    base_model: WeightsSource | None = None
    details: dict[str, Any] = {}  # What only this system has.
    sources: list[Source]
    versions: dict[str, str]
    checksums: dict[str, str] = {}
    evaluations: list[dict[str, Any]] = []

    @property
    def labels(self) -> list[str]:
        return [point.label for point in self.operating_points]

    @property
    def synthetic(self) -> bool:
        calibrated_on = self.calibration.sources if self.calibration else []
        return SYNTHETIC_SOURCE in (*(source.name for source in self.sources), *calibrated_on)
