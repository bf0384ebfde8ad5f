"""The losses of models that score any number of findings a film."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from kit.datasets.studies import Box, Studies
from kit.networks.layers import Tensor
from kit.training.network import MAPS, Network, Objective
from kit.training.settings import FindingSettings
from kit.training.stage import LOGITS, Sampler


@keras.saving.register_keras_serializable("kit")
class MaskedBinaryCrossentropy(keras.losses.Loss):
    """Binary cross-entropy in which an unknown label, NaN, costs nothing.

    `y_true` and `y_pred` are (films, labels). A film's loss is the mean over all its labels.

    >>> float(MaskedBinaryCrossentropy()([[1.0, float("nan")]], [[0.5, 0.9]]))  # ln(2) / 2
    0.3465736
    """

    def __init__(self, from_logits: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.from_logits = from_logits

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        known = ops.logical_not(ops.isnan(y_true))
        losses = ops.binary_crossentropy(ops.where(known, y_true, 0.0), y_pred, self.from_logits)
        return ops.mean(ops.where(known, losses, 0.0), axis=-1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"from_logits": self.from_logits}


@keras.saving.register_keras_serializable("kit")
class BoxLoss(keras.losses.Loss):
    """The negative log of the share of an activation map's softmax that falls in the boxes.

    `y_true` holds `box_masks` and `y_pred` the maps, both (films, rows, columns, labels).
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        shares = ops.exp(y_pred - ops.logsumexp(y_pred, axis=(1, 2), keepdims=True))
        inside = ops.sum(shares * y_true, axis=(1, 2))
        return ops.mean(-ops.max(y_true, axis=(1, 2)) * ops.log(inside + 1e-6), axis=-1)


def findings_objective(settings: FindingSettings, studies: Studies, network: Network) -> Objective:
    """The masked loss and, where the data has boxes, the box loss."""
    y_true, labels, training = studies.targets.to_numpy(), studies.labels, studies.rows_in("train")
    boxes, side = studies.table["boxes"].to_numpy(), network.activation_maps.shape[1]
    losses: dict[str, keras.losses.Loss] = {LOGITS: MaskedBinaryCrossentropy(from_logits=True)}
    sampler = sample_normals(studies, settings.normal_ratio)
    objective = partial(Objective, sampler=sampler, skips_normals=bool(settings.normal_ratio))
    if not settings.box_weight or not any(boxes[training]):
        return objective(losses, lambda row, _: {LOGITS: y_true[row]})

    def targets(row: int, warp: np.ndarray) -> dict[str, np.ndarray]:
        return {LOGITS: y_true[row], MAPS: box_masks(boxes[row], labels, warp, side)}

    losses[MAPS] = BoxLoss()
    return objective(losses, targets, loss_weights={MAPS: settings.box_weight})


def sample_normals(studies: Studies, ratio: float | None) -> Sampler:
    """Every training film with a finding, and for each at most `ratio` without, drawn anew.

    The limit holds for each source, so a small one keeps its normals: they show that being from
    there is no finding.
    """
    training = studies.rows_in("train")
    found = (studies.targets.to_numpy()[training] == 1).any(axis=1)
    if ratio is None or not found.any():
        return lambda _: training
    count, sources = math.ceil(ratio * found.sum()), studies.table["source"].to_numpy()[training]
    normals = [training[~found & (sources == source)] for source in studies.sources]
    return lambda random: np.concatenate(
        [training[found], *(random.permutation(rows)[:count] for rows in normals)]
    )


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
