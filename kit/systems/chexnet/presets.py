"""chexnet's presets. `docs/chexnet.md` describes each."""

from typing import Any

from kit.serving.bundle import shipped
from kit.serving.manifest import ENSEMBLE
from kit.training.augment import MILD_AUGMENTATION
from kit.training.settings import MIXED_POOL

_FAST: dict[str, Any] = {
    "backbone": "densenet121",
    "trim_borders": True,
    "trained_blocks": 2,
    "cached_views": 3,
    "pooling_sharpness": 1.0,
    "box_weight": 0.6,
    "epochs": 4,
    "learning_rate": 2e-4,
    "head_rate_factor": 10,
}
_STRONG_AUGMENTATION = {"rotation": 13, "zoom": 0.16, "shift": 0.08, "gamma": 0.4, "contrast": 0.26}
PRESETS = {
    "fast": _FAST,
    "paper": {
        "backbone": "densenet121_bn",
        "epochs": 100,
        "learning_rate": 1e-4,
        "schedule": "plateau",
        "plateau_factor": 0.1,
        "plateau_patience": 1,
        "stop_patience": 5,
        "keep": "val_loss",
    },
    "teacher": _FAST
    | _STRONG_AUGMENTATION
    | {
        "cached_views": 0,
        "epochs": 16,
        "average_epochs": 8,
        "learning_rate": 1.5e-4,
        "head_rate_factor": 13,
        "dropout": 0.1,
        "prevalence": "table",
    },
    "shipped": _FAST | MIXED_POOL | {"shrink": 0.43, "epochs": 7, "dropout": 0.1},
    "screen": _FAST
    | MIXED_POOL
    | {
        "backbone": "resnet18",
        "size": 160,
        "shrink": 0.2,
        "trained_blocks": 3,
        "teachers": shipped(ENSEMBLE),
        "teachers_see": "original",
        "teacher_weight": 0.7,
        "epochs": 6,
        "batch_size": 32,
    },
    "import": {"backbone": "densenet121", "epochs": 0, "learning_rate": 1e-4},
    "tiny": {
        "backbone": "tiny_densenet",
        "size": 64,
        **MILD_AUGMENTATION,
        "pooling_sharpness": 1.0,
        "box_weight": 0.6,
        "epochs": 20,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "precision": "float32",
        "phantoms": 240,
    },
}
