"""How a classifier does on `val`, between epochs."""

from collections.abc import Callable, Iterable

import keras
import numpy as np

from kit.networks.layers import Tensor
from kit.scoring.metrics import macro_auroc
from kit.training.stage import Batch


def score_batches(
    model: keras.Model,
    batches: Iterable[Batch],
    loss: Callable[[Tensor, Tensor], Tensor],
    exclusive: bool = False,
) -> dict[str, float]:
    pairs = [
        (targets["logits"], model.predict_on_batch(inputs)["logits"]) for inputs, targets in batches
    ]
    truth, logits = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
    if exclusive:
        right = logits.argmax(axis=1) == truth.argmax(axis=1)
        scores = np.asarray(keras.ops.log_softmax(logits))
    else:
        right, scores = ((logits > 0) == truth)[~np.isnan(truth)], logits
    return {
        "val_loss": float(np.mean(loss(truth, logits))),
        "val_accuracy": float(right.mean()),
        "val_auroc": float(macro_auroc(truth, scores)[0]),
    }
