"""A network with its optimiser and its batches: one step, and one look at `val`.

We call `train_on_batch` and not `fit`: a run can then resume inside an epoch, and Keras' `fit`
does not work under `MultiWorkerMirroredStrategy`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kit.networks.layers import Tensor
from kit.scoring.metrics import auroc, mean_of_known
from kit.training.pipeline import Batch, Pipeline
from kit.training.settings import Settings
from kit.training.stage import HEAD, Network


class HeadFirstAdam(keras.optimizers.Adam):
    """Adam that moves the new head faster than the pretrained layers."""

    def __init__(self, head_rate_factor: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.head_rate_factor = head_rate_factor

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self._is_head = [variable.path.startswith(HEAD) for variable in variables]

    def update_step(self, gradient: Tensor, variable: Tensor, learning_rate: Tensor) -> None:
        if self._is_head[self._get_variable_index(variable)]:
            learning_rate = learning_rate * self.head_rate_factor
        super().update_step(gradient, variable, learning_rate)


class Learner:
    def __init__(
        self, network: Network, pipeline: Pipeline, settings: Settings, cache_path: Path | None
    ) -> None:
        self.pipeline, self.exclusive = pipeline, network.exclusive
        self.losses = dict(pipeline.objective.losses)
        network.freeze(settings.trained_blocks)
        image, frozen_end = network.encoder.image, network.frozen_output(settings.trained_blocks)
        if cache_path and settings.cached_views and frozen_end is not image:
            pipeline.cache_activations(keras.Model(image, frozen_end), cache_path)
        outputs = {name: network.outputs()[name] for name in self.losses}
        top = keras.Model(frozen_end, outputs)
        self.model = keras.Model(image, outputs) if pipeline.cache is None else top
        self.model.compile(
            HeadFirstAdam(settings.head_rate_factor, global_clipnorm=settings.gradient_clip),
            self.losses,
        )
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
        areas = np.array([auroc(*pair)[0] for pair in zip(truth.T, scores.T, strict=True)])
        return {
            "val_loss": float(np.mean(self.losses["logits"](truth, logits))),
            "val_accuracy": float(right.mean()),
            "val_auroc": float(mean_of_known(areas)),
        }
