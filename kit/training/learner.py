"""A stage with its optimiser: its batches, and one step.

We do not call `fit`: a run can then resume inside an epoch, and Keras' `fit` does not work under
`MultiWorkerMirroredStrategy`.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from kit.files import fingerprint
from kit.parallel import ordered_map
from kit.training.distribution import cluster
from kit.training.optimizers import make_optimizer
from kit.training.settings import FitSettings
from kit.training.stage import Batch, Picks, Stage, steps_per_epoch, training_picks

Shares = list[tuple[Batch, float]]  # For each local device: its batch, and its part of the whole.


class Learner:
    def __init__(self, stage: Stage, settings: FitSettings) -> None:
        self.stage, self.settings, self.model = stage, settings, stage.model
        self.steps_per_epoch = steps_per_epoch(stage.epoch_rows, settings)
        self.model.compile(make_optimizer(settings, stage.rate_factors), dict(stage.losses))
        self.model.optimizer.build(self.model.trainable_variables)
        trained = stage.trained or stage.model
        self.weights = trained.weights
        # All that changes in training, down to the dropout seeds.
        self.state = [*trained.variables, *self.model.optimizer.variables]
        rows = np.asarray(stage.epoch_rows(np.random.default_rng(0))).tolist()
        cluster().require_same(fingerprint(rows, len(self.state)), "readable films or hardware")
        self._update = self._updater()

    def batches(self, first_step: int) -> Iterator[Shares]:
        picks = training_picks(self.stage.epoch_rows, self.settings)
        return ordered_map(self._read, islice(picks, first_step, None))

    def step(self, shares: Shares, learning_rate: float) -> float:
        self.model.optimizer.learning_rate = learning_rate
        return self._update(shares)

    def _read(self, picks: Picks) -> Shares:
        return [(self.stage.batch(own), len(own) / len(picks)) for own in cluster().shares(picks)]

    def _updater(self) -> Callable[[Shares], float]:
        if strategy := cluster().strategy:
            from kit.training.update import Update  # JAX trains without TensorFlow.

            return Update(self.stage, strategy)
        return lambda shares: self.model.train_on_batch(*shares[0][0], return_dict=True)["loss"]
