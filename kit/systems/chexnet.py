"""Fourteen findings from DenseNet-121. Each score is pooled from that finding's own map."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from kit.datasets.studies import Box, Studies
from kit.errors import KitError
from kit.labels import FINDINGS
from kit.networks.layers import SoftMaximumPooling, Tensor
from kit.training.settings import Amount, Settings
from kit.training.stage import LAST_LAYER, Network, Objective, System, encoder_for

_START_PROBABILITY = 0.07


class ChexnetSettings(Settings):
    pooling_sharpness: Amount = 0.0
    box_weight: Amount = 0.0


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
PRESETS = {
    "fast": _FAST,
    "paper": {
        "backbone": "densenet121",
        "epochs": 100,
        "learning_rate": 1e-4,
        "schedule": "plateau",
        "plateau_factor": 0.1,
        "plateau_patience": 1,
        "stop_patience": 5,
        "keep": "val_loss",
    },
    "shipped": _FAST | {"prevalence": "table"},
    "import": {"backbone": "densenet121", "epochs": 0, "learning_rate": 1e-4},
    "tiny": {
        "backbone": "tiny_densenet",
        "size": 64,
        "flip": False,
        "pooling_sharpness": 1.0,
        "box_weight": 0.6,
        "epochs": 20,
        "batch_size": 8,
        "learning_rate": 3e-3,
        "precision": "float32",
        "phantoms": 240,
    },
}


def build_network(settings: ChexnetSettings, label_count: int) -> Network:
    encoder = encoder_for(settings)
    if encoder.grid.shape[-1] == 1:
        raise KitError(f"chexnet needs a convolutional backbone, not {settings.backbone}")
    start = float(np.log(_START_PROBABILITY / (1 - _START_PROBABILITY)))
    maps = layers.Dense(
        label_count,
        kernel_initializer="zeros",
        bias_initializer=keras.initializers.Constant(start),
        name=LAST_LAYER,
        dtype="float32",
    )(encoder.grid)
    logits = SoftMaximumPooling(settings.pooling_sharpness, dtype="float32")(maps)
    return Network(encoder, logits, maps, exclusive=False)


def build_objective(settings: ChexnetSettings, studies: Studies, network: Network) -> Objective:
    truth, labels = studies.truth.to_numpy(), studies.labels
    boxes, side = studies.table["boxes"].to_numpy(), network.maps.shape[1]
    training = studies.rows_in("train")

    def targets(row: int, warp: np.ndarray) -> dict[str, np.ndarray]:
        return {"logits": truth[row], "maps": box_masks(boxes[row], labels, warp, side)}

    def weighted_box_loss(masks: Tensor, maps: Tensor) -> Tensor:
        return settings.box_weight * box_loss(masks, maps)

    return Objective(
        {"logits": masked_loss, "maps": weighted_box_loss}, targets, lambda _: training
    )


def masked_loss(truth: Tensor, logits: Tensor) -> Tensor:
    """Binary cross-entropy in which an unknown label, NaN, costs nothing."""
    known = ops.logical_not(ops.isnan(truth))
    losses = ops.binary_crossentropy(ops.where(known, truth, 0.0), logits, from_logits=True)
    return ops.mean(ops.where(known, losses, 0.0), axis=-1)


def box_loss(masks: Tensor, maps: Tensor) -> Tensor:
    """The negative log of the share of a map's softmax that falls in the finding's boxes."""
    shares = ops.exp(maps - ops.logsumexp(maps, axis=(1, 2), keepdims=True))
    inside = ops.sum(shares * masks, axis=(1, 2))
    return ops.mean(-ops.max(masks, axis=(1, 2)) * ops.log(inside + 1e-6), axis=-1)


def box_masks(
    boxes: Sequence[Box], labels: Sequence[str], warp: np.ndarray, side: int
) -> np.ndarray:
    """For each label, how much of each map cell its boxes cover, with the fullest cell at 1."""
    masks = np.zeros((side, side, len(labels)), np.float32)
    edges = np.linspace(0, 1, side + 1)[:, None]
    for label, (left, top, right, bottom) in boxes:
        if label in labels:
            centre = warp @ ((left + right) / 2, (top + bottom) / 2, 1)
            half = np.hypot(*warp[:, :2]) * (right - left, bottom - top) / 2
            across, down = np.diff(edges.clip(centre - half, centre + half), axis=0).T
            cover = np.outer(down, across)
            mask = masks[..., labels.index(label)]
            np.maximum(mask, cover / max(cover.max(), 1e-9), out=mask)
    return masks


SYSTEM = System(
    "chexnet", ChexnetSettings, PRESETS, False, FINDINGS, build_network, build_objective
)
