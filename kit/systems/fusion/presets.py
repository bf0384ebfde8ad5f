"""Fusion's settings and presets. `docs/fusion.md` describes each."""

from typing import Annotated, Any, Literal

from kit.serving.bundle import shipped
from kit.training.augment import MILD_AUGMENTATION, NO_AUGMENTATION
from kit.training.settings import (
    MINILM,
    AtLeastOne,
    Count,
    FindingSettings,
    OrNone,
    PairedSettings,
    Share,
)

CLASSIFIERS = ("image", "report", "late", "middle", "early")

Epochs = Annotated[AtLeastOne | None, OrNone]


class FusionSettings(FindingSettings, PairedSettings):
    ADDED = PairedSettings.ADDED - {"folds"}  # It has always been in the name of its runs.

    text_weights: str = MINILM
    by_sentence: bool = False
    lstm_width: AtLeastOne = 256
    neighbours: Count = 2
    fused: Literal["features", "scores"] = "features"
    early_from_singles: bool = False
    served: Literal["late", "middle", "early"] = "early"

    image_epochs: Epochs = None
    report_epochs: Epochs = None
    late_epochs: Epochs = None
    middle_epochs: Epochs = None
    early_epochs: Epochs = None

    wrong_share: Share = 0.0
    missing_share: Share = 0.0
    flag_specificity: Share = 0.91
    flag_sensitivity: Share = 0.95

    def of_stage(self, name: str) -> "FusionSettings":
        """What trains of the image network, and for how long."""
        blocks = {"late": 0, "middle": 1, "early": None}.get(name, self.trained_blocks)
        epochs = getattr(self, f"{name}_epochs") or self.epochs
        return self.model_copy(update={"trained_blocks": blocks, "epochs": epochs})


_FAST: dict[str, Any] = {
    "backbone": "densenet121",
    "weights": shipped("chexnet"),
    **NO_AUGMENTATION,
    "trim_margins": True,
    "trim_borders": True,
    "pooling_sharpness": 1.0,
    "trained_blocks": 0,
    "cached_views": 1,
    "by_sentence": True,
    "lstm_width": 64,
    "dropout": 0.1,
    "fused": "scores",
    "early_from_singles": True,
    "served": "late",
    "wrong_share": 0.1,
    "missing_share": 0.05,
    "epochs": 2,
    "report_epochs": 6,
    "middle_epochs": 1,
    "early_epochs": 1,
    "learning_rate": 3e-5,
    "head_rate_factor": 100,
    "gradient_clip": 1.0,
}
PRESETS = {
    "fast": _FAST,
    "paper": {
        "labels": "pneumonia",
        "backbone": "seresnext101",
        "equalise": True,
        "invert": True,
        "elastic": 0.02,
        "gamma": 0,
        "contrast": 0,
        "text_weights": "emilyalsentzer/Bio_ClinicalBERT",
        "composed_share": 0,
        "epochs": 150,
        "learning_rate": 1e-4,
        "schedule": "restarts",
        "min_learning_rate": 1e-8,
        "keep": "val_loss",
    },
    "shipped": _FAST | {"prevalence": "table"},
    "tiny": {
        "labels": "effusion,cardiomegaly",
        "backbone": "tiny_densenet",
        "size": 64,
        **MILD_AUGMENTATION,
        "text_weights": "random",
        "by_sentence": True,
        "lstm_width": 16,
        "early_from_singles": True,
        "wrong_share": 0.1,
        "missing_share": 0.05,
        "epochs": 2,
        "image_epochs": 30,
        "report_epochs": 25,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "head_rate_factor": 4,
        "precision": "float32",
        "phantoms": 160,
    },
}
