"""Which views of which films make each batch, and the frozen layers' outputs for them.

A batch depends only on the seed and its step, so any process can make any part of any batch.
"""

import logging
import math
import shutil
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import keras
import numpy as np

from kit.imaging.preprocess import to_input
from kit.parallel import ordered_map, progress
from kit.training.array_file import ArrayFile
from kit.training.augment import draw_view
from kit.training.films import PreparedFilms
from kit.training.settings import Settings
from kit.training.stage import Objective

log = logging.getLogger(__name__)

Batch = tuple[np.ndarray, dict[str, np.ndarray]]

FORWARD_BATCH = 8  # Small enough for the activations to stay in a CPU's cache.
_DISK_SHARE = 0.5


class Pipeline:
    """Makes batches from picks: arrays with a row number and a view number on each line."""

    def __init__(
        self, films: PreparedFilms, objective: Objective, settings: Settings, val_rows: np.ndarray
    ) -> None:
        self.films, self.objective, self.settings = films, objective, settings
        self.val_picks = np.c_[val_rows, np.zeros_like(val_rows)]
        drawn = len(objective.epoch_rows(np.random.default_rng(0)))
        self.steps_per_epoch = math.ceil(drawn / settings.batch_size)
        self.cache: ArrayFile | None = None
        self._first_slot = np.zeros(0, int)

    def training_batches(self, first_step: int) -> Iterator[Batch]:
        return ordered_map(self._batch, islice(self._training_picks(), first_step, None))

    def validation_batches(self) -> Iterator[Batch]:
        return ordered_map(self._batch, _in_batches(self.val_picks))

    def cache_activations(self, frozen: keras.Model, path: Path) -> None:
        """From here on, batches hold `frozen`'s outputs instead of images, if the disk has room."""
        view_counts = np.zeros(len(self.films.positions), int)
        view_counts[self.val_picks[:, 0]] = 1
        for picks in islice(self._training_picks(), self.settings.epochs * self.steps_per_epoch):
            np.maximum.at(view_counts, picks[:, 0], picks[:, 1] + 1)
        first_slot = view_counts.cumsum() - view_counts
        rows = np.arange(len(view_counts)).repeat(view_counts)
        wanted = np.c_[rows, np.arange(len(rows)) - first_slot[rows]]

        cache = ArrayFile(path, frozen.output.shape[1:], frozen.output.dtype)
        done = len(cache)
        needed = (len(wanted) - done) * cache.item_bytes
        if needed > _DISK_SHARE * shutil.disk_usage(path.parent).free:
            log.warning(
                "Not caching the frozen layers: %.1f GB is over half the free disk space. "
                "Training will take longer.",
                needed / 1e9,
            )
            path.unlink()
            return
        batches = _in_batches(wanted[done:])
        images = ordered_map(self._images, batches)
        for batch in progress(images, "Frozen layers", len(batches), unit="batch"):
            cache.write(len(cache), frozen.predict_on_batch(batch))
        self.cache, self._first_slot = cache, first_slot

    def _training_picks(self) -> Iterator[np.ndarray]:
        """Endless. A film's view is the number of times that it has been drawn before."""
        settings, times_drawn = self.settings, np.zeros(len(self.films.positions), int)
        for epoch in count():
            random = np.random.default_rng([settings.seed, epoch])
            order = random.permutation(self.objective.epoch_rows(random))
            for rows in np.resize(order, (self.steps_per_epoch, settings.batch_size)):
                views = np.empty_like(rows)
                for position, row in enumerate(rows):
                    views[position] = times_drawn[row]
                    times_drawn[row] += 1
                yield np.c_[rows, views % settings.cached_views if settings.cached_views else views]

    def _images(self, picks: np.ndarray) -> np.ndarray:
        squares = self.films.read(picks[:, 0])
        views = (draw_view(self.settings, row, number) for row, number in picks)
        return to_input(np.stack([v.apply(s) for v, s in zip(views, squares, strict=True)]))

    def _batch(self, picks: np.ndarray) -> Batch:
        if self.cache is None:
            inputs = self._images(picks)
        else:
            inputs = self.cache.read(self._first_slot[picks[:, 0]] + picks[:, 1])
        targets = [
            self.objective.targets(
                row, draw_view(self.settings, row, number).from_film(self.films.regions[row])
            )
            for row, number in picks
        ]
        return inputs, {name: np.stack([t[name] for t in targets]) for name in targets[0]}


def _in_batches(picks: np.ndarray) -> list[np.ndarray]:
    return [picks[at : at + FORWARD_BATCH] for at in range(0, len(picks), FORWARD_BATCH)]
