"""vit8's settings and presets. `docs/vit8.md` describes each."""

from typing import Annotated, Any

from kit.training.augment import MILD_AUGMENTATION, NO_AUGMENTATION
from kit.training.settings import Amount, OrNone, Positive, Settings, Widths


class Vit8Settings(Settings):
    head_units: Widths = (512, 256)
    resample_to: Amount = 1.0
    limit_to: Annotated[Positive | None, OrNone] = None
    class_weights: bool = True


_PAPER: dict[str, Any] = {
    "backbone": "vit_b16",
    "trained_blocks": 12,
    "clahe_clip": 2.0,
    "dropout": 0.5,
    "val_share": 0.05,
    "epochs": 100,
    "learning_rate": 1e-5,
    "schedule": "plateau",
    "stop_patience": 5,
    "keep": "val_accuracy",
}
_PAPER_CNN = {"trained_blocks": None, "learning_rate": 1e-3, "batch_size": 120}
_FAST: dict[str, Any] = {
    "backbone": "vit_b16",
    "trained_blocks": 3,
    "cached_views": 1,
    "patch_dropout": 0.5,
    "clahe_clip": 2.0,
    "dropout": 0.1,
    "resample_to": 0.4,
    "limit_to": 1.5,
    "class_weights": False,
    "epochs": 4,
    "learning_rate": 1e-4,
    "head_rate_factor": 5,
    "gradient_clip": 1.0,
    "phantoms": 320,
}
PRESETS = {
    "fast": _FAST | NO_AUGMENTATION,
    "paper": _PAPER,
    **{
        f"paper_{name}": _PAPER | _PAPER_CNN | {"backbone": name}
        for name in ("vgg16", "vgg19", "resnet50", "inception_v3")
    },
    "paper_densenet121": _PAPER | _PAPER_CNN | {"backbone": "densenet121_bn"},
    "comparison": _FAST
    | NO_AUGMENTATION
    | {"size": 128, "trained_blocks": 1, "max_train_films": 1000, "epochs": 5},
    "shipped": _FAST
    | {
        "backbone": "dinov2_s",
        "trim_borders": True,
        "trained_blocks": 5,
        "cached_views": 2,
        "epochs": 6,
        "average_epochs": 3,
        "learning_rate": 5e-5,
        "head_rate_factor": 10,
    },
    "tiny": {
        "backbone": "tiny_vit",
        "size": 64,
        **MILD_AUGMENTATION,
        "epochs": 30,
        "batch_size": 8,
        "learning_rate": 1e-3,
        "gradient_clip": 1.0,
        "precision": "float32",
        "phantoms": 240,
    },
}
