"""report's settings and presets. `docs/report.md` describes each."""

from typing import Annotated, Any, Literal

from pydantic import Field

from kit.serving.bundle import shipped
from kit.serving.manifest import ENSEMBLE
from kit.training.settings import AtLeastOne, PairedSettings, Share


class ReportSettings(PairedSettings):
    encoder: str = shipped("chexnet")
    decoder: Literal["lstm", "transformer"]
    glove: str = ""
    max_words: Annotated[int, Field(ge=5)] = 4000
    least_patients: AtLeastOne = 3
    max_length: AtLeastOne = 153
    width: Annotated[int, Field(ge=8, multiple_of=8)]
    embedding_width: AtLeastOne = 300
    depth: AtLeastOne = 2
    dropout: Share = 0.1
    image_dropout: Share = 0.5


_FAST: dict[str, Any] = {
    "decoder": "transformer",
    "width": 128,
    "max_length": 100,
    "epochs": 10,
    "batch_size": 16,
    "learning_rate": 2e-3,
    "gradient_clip": 1.0,
    "precision": "float32",
}
PRESETS = {
    "fast": _FAST,
    "paper": {
        "decoder": "lstm",
        "width": 256,
        "max_words": 1437,
        "epochs": 20,
        "learning_rate": 1e-3,
        "schedule": "plateau",
        "keep": "val_loss",
        "precision": "float32",
    },
    "shipped": _FAST | {"encoder": shipped(ENSEMBLE), "epochs": 12},
    "tiny": _FAST
    | {"width": 32, "depth": 1, "max_length": 40, "learning_rate": 1e-2, "phantoms": 120},
}
