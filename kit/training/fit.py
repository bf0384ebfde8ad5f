"""The training loop that every system shares, and the learning-rate sweep."""

import logging
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from kit.errors import KitError
from kit.parallel import progress
from kit.training import checkpoint, schedule
from kit.training.distribution import cluster
from kit.training.learner import Learner
from kit.training.settings import FitSettings
from kit.training.stage import Stage

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 120

_SWEEP_STEPS, _SWEEP_FROM, _SWEEP_TO = 100, 1e-7, 1e-1
_SWEEP_SMOOTHING, _SWEEP_DIVERGED = 0.1, 4


@dataclass
class _Progress:
    step: int = 0
    epoch_loss: float = 0.0
    seconds: float = 0.0  # Spent on this stage, over all the attempts.
    history: list[dict[str, float]] = field(default_factory=list)


def fit(stage: Stage, settings: FitSettings, folder: Path) -> pd.DataFrame:
    """Train, or carry on from the checkpoint in `folder`. Ends with the weights to keep.

    Only the chief touches `folder`. The other workers take its weights at the start and the end.
    """
    learner, last, done = Learner(stage, settings), folder / "last.safetensors", _Progress()
    is_chief = cluster().is_chief

    def kept_files() -> list[Path]:
        epochs = schedule.kept_epochs(settings, done.history)
        return [folder / f"epoch-{epoch + 1}.safetensors" for epoch in epochs]

    if is_chief and last.exists():
        done = _Progress(**checkpoint.restore(last, learner.state))
    done = _Progress(**cluster().from_chief(asdict(done)))
    cluster().copy_from_chief(learner.state)
    if done.step:
        log.info("Resuming at step %d", done.step)
    per_epoch = learner.steps_per_epoch
    total, saved_at = settings.epochs * per_epoch, time.monotonic()
    began = saved_at - done.seconds
    for batch in progress(learner.batches(done.step), "Training", total, done.step, unit="step"):
        if schedule.is_finished(settings, done.history):
            break
        rate = schedule.learning_rate(settings, done.history, done.step / total)
        loss = learner.step(batch, rate)
        if not math.isfinite(loss):
            raise KitError(f"the loss is {loss} at step {done.step}; lower learning_rate")
        done.step += 1
        done.epoch_loss += loss / per_epoch
        done.seconds = time.monotonic() - began
        ends_epoch = done.step % per_epoch == 0
        if ends_epoch:
            _end_epoch(stage, done, rate)
            if is_chief and len(done.history) - 1 in schedule.kept_epochs(settings, done.history):
                checkpoint.save(kept_files()[-1], learner.weights, {})
        if is_chief and (ends_epoch or time.monotonic() - saved_at > CHECKPOINT_SECONDS):
            checkpoint.save(last, learner.state, asdict(done))
            saved_at = time.monotonic()
            for stale in set(folder.glob("epoch-*")) - set(kept_files()):
                stale.unlink()
    if is_chief:
        checkpoint.restore_mean(kept_files(), learner.weights)
    cluster().copy_from_chief(learner.weights)
    kept = schedule.kept_epochs(settings, done.history)
    if len(kept) > 1:
        log.info("The mean of the last %d epochs: %s", len(kept), _listed(stage.validate()))
    return pd.DataFrame(done.history).assign(kept=lambda history: history.index.isin(kept))


def _end_epoch(stage: Stage, done: _Progress, rate: float) -> None:
    # The schedule follows these, so a last digit that differed would part the workers.
    scores = cluster().from_chief({"loss": done.epoch_loss, **stage.validate()})
    epoch = len(done.history) + 1
    done.history.append({"epoch": epoch, "learning_rate": rate, **scores, "seconds": done.seconds})
    done.epoch_loss = 0.0
    log.info("Epoch %d: %s", epoch, _listed(scores))


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in scores.items())


def sweep_learning_rate(stage: Stage, settings: FitSettings) -> pd.DataFrame:
    """The loss as the rate grows from a to b by a(b/a)^t, until it diverges."""
    learner, rates = Learner(stage, settings), np.geomspace(_SWEEP_FROM, _SWEEP_TO, _SWEEP_STEPS)
    steps = zip(rates, learner.batches(0), strict=False)
    losses: list[float] = []
    for rate, batch in progress(steps, "Sweep", len(rates), unit="step"):
        losses.append(learner.step(batch, float(rate)))
        if not losses[-1] < _SWEEP_DIVERGED * np.mean(losses[:10]):
            break
    table = pd.DataFrame({"learning_rate": rates[: len(losses)], "loss": losses})
    return table.assign(smoothed_loss=table["loss"].ewm(alpha=_SWEEP_SMOOTHING).mean())
