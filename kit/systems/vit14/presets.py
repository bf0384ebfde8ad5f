"""vit14's settings and presets. `docs/vit14.md` describes each."""

from typing import Annotated, Any, Literal

from kit.training.augment import MILD_AUGMENTATION, NO_AUGMENTATION
from kit.training.settings import (
    MIXED_POOL,
    AtLeastOne,
    Count,
    FindingSettings,
    OrNone,
    Share,
)


class Vit14Settings(FindingSettings):
    stride: Annotated[AtLeastOne | None, OrNone] = None
    regions: Count = 1
    class_token_alone: bool = False
    patch_scores: bool = False
    patient_data: Literal["none", "without_history", "with_history"] = "with_history"
    withhold: Share = 0.3
    drop_earliest: bool = False


_FAST: dict[str, Any] = {
    "backbone": "dinov2_s",
    "size": 201,
    "stride": 11,
    "trim_borders": True,
    "patch_scores": True,
    "pooling_sharpness": 1.0,
    "box_weight": 0.6,
    "trained_blocks": 4,
    "cached_views": 1,
    "epochs": 3,
    "batch_size": 8,
    "learning_rate": 5e-5,
    "head_rate_factor": 10,
    "gradient_clip": 1.0,
}
PRESETS = {
    "fast": _FAST | NO_AUGMENTATION,
    "paper": {
        "backbone": "vit_b16",
        "stride": 12,
        "dropout": 0.1,
        **NO_AUGMENTATION,
        "drop_earliest": True,
        "val_share": 0.1,
        "epochs": 30,
        "optimizer": "sgd",
        "learning_rate": 3e-2,
        "warmup": 0,
        "gradient_clip": 1.0,
        "keep": "val_auroc",
    },
    "shipped": _FAST
    | MIXED_POOL
    | {
        "size": 196,
        "stride": 14,
        "shrink": 0.35,
        "trained_blocks": 8,
        "epochs": 5,
        "batch_size": 16,
        "learning_rate": 6e-5,
    },
    "overlapping": _FAST
    | {
        "trained_blocks": 5,
        "cached_views": 3,
        "epochs": 5,
        "average_epochs": 2,
        "prevalence": "table",
    },
    "ablation": {
        "backbone": "dinov2_s",
        "size": 168,
        "stride": 11,
        "trim_borders": True,
        **NO_AUGMENTATION,
        "patient_data": "none",
        "dropout": 0.1,
        "trained_blocks": 1,
        "cached_views": 1,
        "epochs": 5,
        "learning_rate": 1e-4,
        "head_rate_factor": 3,
        "gradient_clip": 1.0,
    },
    "tiny": {
        "backbone": "tiny_vit",
        "size": 62,
        "stride": 6,
        **MILD_AUGMENTATION,
        "patch_scores": True,
        "pooling_sharpness": 1.0,
        "box_weight": 0.6,
        "epochs": 30,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "precision": "float32",
        "phantoms": 240,
    },
}
