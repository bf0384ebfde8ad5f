"""The settings that every system shares. `docs/training.md` describes each."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kit.datasets.loading import Uncertain
from kit.errors import KitError
from kit.imaging.preprocess import Preprocessing
from kit.labels import ABNORMAL, OPACITY, label_name

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _none_from_text(value: object) -> object:
    return None if isinstance(value, str) and value.lower() in ("none", "all") else value


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [part for part in value.split(",") if part.strip()]
    return [value] if isinstance(value, int) else value


def _label_list(value: str | list[str]) -> list[str]:
    names = map(label_name, value.split(",") if isinstance(value, str) else value)
    return list(dict.fromkeys(name for name in names if name))


OrNone = BeforeValidator(_none_from_text)
Share = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0)]
AtLeastOne = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Labels = Annotated[list[str], BeforeValidator(_label_list)]
Widths = Annotated[tuple[AtLeastOne, ...], BeforeValidator(_listed)]


class FitSettings(BaseModel):
    """How one stage is fitted."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # A bundle names what these point to by checksum.
    PATHS: ClassVar[set[str]] = {
        "weights",
        "teachers",
        "text_weights",
        "encoder",
        "reports",
        "glove",
    }

    # Newer than some users' runs. At their defaults they are no part of a run's name.
    ADDED: ClassVar[set[str]] = {
        "folds",
        "warmup",
        "head_units",
        "shrink",
        "normal_ratio",
        "trim_margins",
        "compression",
        "further_targets",
        "teachers_see",
    }

    seed: Count = 0
    precision: Literal["auto", "float32", "mixed_bfloat16", "mixed_float16"] = "auto"
    epochs: Count
    batch_size: AtLeastOne = 16
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Positive
    head_rate_factor: Positive = 1.0
    gradient_clip: Annotated[Positive | None, OrNone] = None
    schedule: Literal["cosine", "plateau", "restarts"] = "cosine"
    warmup: Share = 0.15
    first_cycle: AtLeastOne = 50
    plateau_factor: Share = 0.2
    plateau_patience: Count = 3
    min_learning_rate: Amount = 1e-7
    stop_patience: Annotated[Count | None, OrNone] = None
    keep: Literal["last", "val_accuracy", "val_auroc", "val_loss"] = "last"
    average_epochs: AtLeastOne = 1

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = problem["loc"][0]
            if problem["type"] == "extra_forbidden":
                known = ", ".join(sorted(cls.model_fields))
                raise KitError(f"no setting is named {name!r}; there are {known}") from None
            raise KitError(f"{name}={problem['input']}: {problem['msg'].lower()}") from None

    @classmethod
    def of_preset(cls, preset: Mapping[str, Any], **changes: Any) -> Self:
        return cls.checked({**preset, **changes})

    def without_paths(self) -> dict[str, Any]:
        """What a bundle may store."""
        return self.model_dump(exclude=self.PATHS)

    def identity(self) -> dict[str, Any]:
        """What tells one run from another."""
        at_default = self.ADDED - self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(exclude=self.PATHS | at_default)


class RunSettings(FitSettings):
    """What every system has."""

    labels: Labels = []
    uncertain: Uncertain = "mask"
    val_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.15
    test_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    folds: Count = 0
    max_train_films: Annotated[AtLeastOne | None, OrNone] = None
    phantoms: Annotated[int, Field(ge=24)] = 400


class Settings(RunSettings):
    """Of the systems that train an image network."""

    size: Annotated[int, Field(ge=32, le=2048)] = 224
    trim_margins: bool = False
    trim_borders: bool = False
    equalise: bool = False
    invert: bool = False
    clahe_clip: Amount = 0.0
    clahe_tiles: AtLeastOne = 8

    rotation: Amount = 10.0
    zoom: Share = 0.12
    shift: Share = 0.06
    gamma: Amount = 0.3
    contrast: Amount = 0.2
    flip: bool = True
    elastic: Share = 0.0
    shrink: Share = 0.0
    compression: Share = 0.0

    backbone: str
    weights: str = ""
    teachers: str = ""
    teachers_see: Literal["augmented", "original"] = "augmented"
    teacher_weight: Annotated[float, Field(ge=0, le=1)] = 0.8
    trained_blocks: Annotated[Count | None, OrNone] = None
    cached_views: Count = 0
    patch_dropout: Share = 0.0
    dropout: Share = 0.0

    prevalence: str = "data"
    specificity: Annotated[float, Field(gt=0, le=1)] = 0.95
    sensitivity: Annotated[float, Field(gt=0, le=1)] = 0.90

    def preprocessing(self) -> Preprocessing:
        return Preprocessing(**self.model_dump(include=set(Preprocessing.model_fields)))


class FindingSettings(Settings):
    """Of those that score any number of findings a film."""

    pooling_sharpness: Amount = 0.0
    box_weight: Amount = 0.0
    normal_ratio: Annotated[Positive | None, OrNone] = None
    further_targets: Labels = []


# For NIH's films under RSNA's classes: most are normal, and some exist only small.
MIXED_POOL: dict[str, Any] = {
    "trim_margins": True,
    "cached_views": 0,
    "compression": 0.5,
    "normal_ratio": 0.6,
    "further_targets": [ABNORMAL, OPACITY],
    "prevalence": "table",
}


class PairedSettings(RunSettings):
    """Of the systems that train on films with reports."""

    reports: str = ""
    composed_share: Share = 0.5
