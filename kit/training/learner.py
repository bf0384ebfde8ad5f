"""A network with its optimiser and its batches: one step, and one look at `val`.

We call `train_on_batch` and not `fit`: a run can then resume inside an epoch, and Keras' `fit`
does not work under `MultiWorkerMirroredStrategy`.
"""

from pathlib import Path

import keras
import numpy as np

from kit.scoring.metrics import macro_auroc
from kit.training.optimizers import make_optimizer
from kit.training.pipeline import Batch, Pipeline
from kit.training.settings import Settings
from kit.training.stage import Network


class Learner:
    def __init__(
        self, network: Network, pipeline: Pipeline, settings: Settings, cache_folder: Path | None
    ) -> None:
        self.pipeline, self.exclusive = pipeline, network.exclusive
        self.losses = dict(pipeline.objective.losses)
        network.freeze(settings.trained_blocks)
        image, frozen_end = network.encoder.image, network.frozen_output(settings.trained_blocks)
        if cache_folder and settings.cached_views and frozen_end is not image:
            pipeline.cache_activations(keras.Model(image, frozen_end), cache_folder)
        top = network.model(frozen_end, list(self.losses))
        self.model = network.model(image, list(self.losses)) if pipeline.cache is None else top
        self.model.compile(make_optimizer(settings), self.losses)
        self.model.optimizer.build(self.model.trainable_variables)
        self.weights = top.weights
        # All that changes in training, down to the dropout seeds.
        self.state = [*top.variables, *self.model.optimizer.variables]

    def step(self, batch: Batch, learning_rate: float) -> float:
        self.model.optimizer.learning_rate = learning_rate
        self.model.reset_metrics()
        return float(self.model.train_on_batch(*batch, return_dict=True)["loss"])

    def validate(self) -> dict[str, float]:
        pairs = [
            (targets["logits"], self.model.predict_on_batch(inputs)["logits"])
            for inputs, targets in self.pipeline.validation_batches()
        ]
        truth, logits = (np.concatenate(arrays) for arrays in zip(*pairs, strict=True))
        if self.exclusive:
            right = logits.argmax(axis=1) == truth.argmax(axis=1)
            scores = np.asarray(keras.ops.log_softmax(logits))
        else:
            right, scores = ((logits > 0) == truth)[~np.isnan(truth)], logits
        return {
            "val_loss": float(np.mean(self.losses["logits"](truth, logits))),
            "val_accuracy": float(right.mean()),
            "val_auroc": float(macro_auroc(truth, scores)[0]),
        }
