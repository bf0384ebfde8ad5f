"""quality's settings and presets. `docs/quality.md` and `docs/triplets.md` describe each."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kit.systems.quality.data import LabelsFrom
from kit.training.augment import NO_AUGMENTATION
from kit.training.settings import MINILM, Amount, AtLeastOne, Count, FindingSettings, FitSettings

PhraseVector = Literal["means", "cls"]


class TripletSettings(BaseModel):
    """A mixin for a system's settings."""

    text_weights: str = MINILM
    reports: str = ""
    hold_out_wordings: bool = False
    generated_sentences: Annotated[int, Field(ge=50)] = 20_000
    extractor_blocks: AtLeastOne = 3
    extractor_epochs: AtLeastOne = 4
    extractor_width: AtLeastOne = 96
    aligner_epochs: AtLeastOne = 4
    phrase_vector: PhraseVector = "means"


def stage_settings(seed: int, epochs: int, batch_size: int, rate: float) -> FitSettings:
    return FitSettings(
        seed=seed,
        precision="float32",
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=rate,
        gradient_clip=1.0,
    )


class QualitySettings(FindingSettings, TripletSettings):
    PATHS = FindingSettings.PATHS | {"knowledge", "contrast_weights"}
    ADDED = FindingSettings.ADDED | {"labelled_copies"}

    contrast_with: Literal["patches", "global", "none"] = "patches"
    pooling_sharpness: Amount = 20.0
    projection: AtLeastOne = 128
    contrast_weights: str = ""  # The text encoder of the contrast, if not `text_weights`.
    train_text: bool = False
    knowledge: str = ""
    labels_from: LabelsFrom = "auto"
    amount_weight: Amount = 0.0
    copies: AtLeastOne = 4
    held_out_copies: AtLeastOne = 2
    labelled_copies: Count = 0


_CLIP = "openai/clip-vit-base-patch16"
# A turn, zoom or shift would make or mend a fault. Here `specificity` is that of all the faults.
_ALL: dict[str, Any] = dict.fromkeys(("rotation", "zoom", "shift"), 0) | {
    "flip": False,
    "specificity": 0.93,
    "val_share": 0.1,
}
_FAST = (
    _ALL
    | NO_AUGMENTATION
    | {
        "backbone": "densenet_context",
        "size": 160,
        "trim_borders": True,
        "trained_blocks": 1,
        "cached_views": 1,
        "box_weight": 0.3,
        "amount_weight": 1.0,
        "epochs": 4,
        "batch_size": 32,
        "learning_rate": 2e-4,
        "head_rate_factor": 10,
    }
)
PRESETS = {
    "fast": _FAST,
    "shipped": _FAST
    | {
        "size": 176,
        "trim_margins": True,
        "compression": 0.4,
        "shrink": 0.2,
        "specificity": 0.9,
        "copies": 3,
        "held_out_copies": 3,
        "labelled_copies": 4,
        "epochs": 5,
    },
    "paper": _ALL
    | {
        "backbone": "clip_b16",
        "size": 512,
        "text_weights": "google-bert/bert-base-uncased",
        "extractor_blocks": 12,
        "phrase_vector": "cls",
        "contrast_weights": _CLIP,
        "train_text": True,
        "projection": 512,
        "gamma": 0,
        "contrast": 0,
        "optimizer": "sgd",
        "learning_rate": 2e-3,
        "warmup": 0,
        "epochs": 1000,
        "keep": "val_loss",
    },
    "tiny": _ALL
    | {
        "backbone": "tiny_context",
        "size": 64,
        "text_weights": "random",
        "projection": 32,
        "box_weight": 0.3,
        "held_out_copies": 4,
        "epochs": 10,
        "learning_rate": 3e-3,
        "precision": "float32",
        "phantoms": 120,
        "generated_sentences": 3000,
        "extractor_epochs": 5,
        "extractor_width": 32,
        "aligner_epochs": 4,
    },
}
