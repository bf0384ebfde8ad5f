"""A stage with its optimiser: its batches, and one step.

We call `train_on_batch` and not `fit`: a run can then resume inside an epoch, and Keras' `fit`
does not work under `MultiWorkerMirroredStrategy`.
"""

from collections.abc import Iterator
from itertools import islice

from kit.parallel import ordered_map
from kit.training.optimizers import make_optimizer
from kit.training.precision import dtype_policy
from kit.training.settings import FitSettings
from kit.training.stage import Batch, Stage, steps_per_epoch, training_picks


class Learner:
    def __init__(self, stage: Stage, settings: FitSettings) -> None:
        self.stage, self.settings, self.model = stage, settings, stage.model
        self.steps_per_epoch = steps_per_epoch(stage.epoch_rows, settings)
        with dtype_policy(settings.precision):  # Keras scales the loss if this is float16.
            self.model.compile(make_optimizer(settings, stage.rate_factors), dict(stage.losses))
        self.model.optimizer.build(self.model.trainable_variables)
        trained = stage.trained or stage.model
        self.weights = trained.weights
        # All that changes in training, down to the dropout seeds.
        self.state = [*trained.variables, *self.model.optimizer.variables]

    def batches(self, first_step: int) -> Iterator[Batch]:
        picks = training_picks(self.stage.epoch_rows, self.settings)
        return ordered_map(self.stage.batch, islice(picks, first_step, None))

    def step(self, batch: Batch, learning_rate: float) -> float:
        self.model.optimizer.learning_rate = learning_rate
        self.model.reset_metrics()
        return float(self.model.train_on_batch(*batch, return_dict=True)["loss"])
