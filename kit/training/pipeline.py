"""Which views of which films make each batch, and the frozen layers' outputs for them.

A batch depends only on the seed and its step, so any process can make any part of any batch.
"""

import hashlib
import logging
import math
import shutil
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import keras
import numpy as np

from kit.files import fingerprint, sha256
from kit.imaging.preprocess import to_input
from kit.parallel import ordered_map, progress
from kit.training.array_file import ArrayFile
from kit.training.augment import VIEW_SETTINGS, View, draw_view
from kit.training.films import PreparedFilms
from kit.training.settings import Settings
from kit.training.stage import Objective
from kit.training.teachers import Distiller

log = logging.getLogger(__name__)

Batch = tuple[np.ndarray | list[np.ndarray], dict[str, np.ndarray]]

FORWARD_BATCH = 8  # Small enough for the activations to stay in a CPU's cache.
_DISK_SHARE = 0.5


class Pipeline:
    """Makes batches from picks: lines of a row number and how often it was drawn before."""

    def __init__(
        self,
        films: PreparedFilms,
        objective: Objective,
        settings: Settings,
        val_rows: np.ndarray,
        distiller: Distiller | None,
    ) -> None:
        self.films, self.objective, self.settings = films, objective, settings
        self.val_picks = np.c_[val_rows, np.zeros_like(val_rows)]
        drawn = len(objective.epoch_rows(np.random.default_rng(0)))
        self.steps_per_epoch = math.ceil(drawn / settings.batch_size)
        self.distiller = distiller
        self._opinions: dict[tuple[int, int], np.ndarray] = {}
        self.cache: ArrayFile | None = None
        self._first_slot = np.zeros(0, int)

    def training_batches(self, first_step: int) -> Iterator[Batch]:
        return ordered_map(self._training_batch, islice(self._training_picks(), first_step, None))

    def validation_batches(self) -> Iterator[Batch]:
        return ordered_map(self._batch, _in_batches(self.val_picks))

    def cache_activations(self, frozen: keras.Model, folder: Path) -> None:
        """From here on, batches hold `frozen`'s outputs instead of images, if the disk has room."""
        view_counts = np.zeros(len(self.films.positions), int)
        view_counts[self.val_picks[:, 0]] = 1
        for picks in islice(self._training_picks(), self.settings.epochs * self.steps_per_epoch):
            np.maximum.at(view_counts, picks[:, 0], self._views(picks) + 1)
        first_slot = view_counts.cumsum() - view_counts
        rows = np.arange(len(view_counts)).repeat(view_counts)
        wanted = np.c_[rows, np.arange(len(rows)) - first_slot[rows]]

        path = folder / self._cache_name(frozen, view_counts)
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

    def _cache_name(self, frozen: keras.Model, view_counts: np.ndarray) -> str:
        """Named by all that decides its contents, so runs can share it and it is never stale."""
        digest = hashlib.sha256()
        for array in (self.films.positions, view_counts, *frozen.get_weights()):
            digest.update(array.tobytes())
        views = self.settings.model_dump(include={"seed", *VIEW_SETTINGS})
        output = frozen.output.shape, frozen.output.dtype
        return fingerprint(digest.hexdigest(), sha256(self.films.file.path), views, output)

    def _views(self, picks: np.ndarray) -> np.ndarray:
        limit = self.settings.cached_views
        return picks[:, 1] % limit if limit else picks[:, 1]

    def _draw_views(self, picks: np.ndarray) -> list[View]:
        pairs = zip(picks[:, 0], self._views(picks), strict=True)
        return [draw_view(self.settings, row, number) for row, number in pairs]

    def _training_picks(self) -> Iterator[np.ndarray]:
        settings, times_drawn = self.settings, np.zeros(len(self.films.positions), int)
        for epoch in count():
            random = np.random.default_rng([settings.seed, epoch])
            order = random.permutation(self.objective.epoch_rows(random))
            for rows in np.resize(order, (self.steps_per_epoch, settings.batch_size)):
                picks = np.c_[rows, rows]
                for pick in picks:
                    pick[1] = times_drawn[pick[0]]
                    times_drawn[pick[0]] += 1
                yield picks

    def _squares(self, picks: np.ndarray) -> np.ndarray:
        pairs = zip(self._draw_views(picks), self.films.read(picks[:, 0]), strict=True)
        return np.stack([view.apply(square) for view, square in pairs])

    def _images(self, picks: np.ndarray) -> np.ndarray:
        return to_input(self._squares(picks))

    def _training_batch(self, picks: np.ndarray) -> Batch:
        inputs, targets = self._batch(picks)
        if self.distiller:
            # Only a limited set of views comes round again.
            known = self._opinions if self.settings.cached_views else {}
            keys = list(zip(picks[:, 0], self._views(picks), strict=True))
            for key, pick in zip(keys, picks, strict=True):
                if key not in known:
                    known[key] = self.distiller.opinion(self._squares(pick[None])[0])
            opinions = np.array([known[key] for key in keys])
            targets["logits"] = self.distiller.blend(targets["logits"], opinions)
        return inputs, targets

    def _batch(self, picks: np.ndarray) -> Batch:
        rows, patient = picks[:, 0], self.objective.patient
        if self.cache is None:
            images = self._images(picks)
        else:
            images = self.cache.read(self._first_slot[rows] + self._views(picks))
        targets = [
            self.objective.targets(row, view.from_film(self.films.regions[row]))
            for row, view in zip(rows, self._draw_views(picks), strict=True)
        ]
        inputs = [images, np.stack([patient(*pick) for pick in picks])] if patient else images
        return inputs, {name: np.stack([t[name] for t in targets]) for name in targets[0]}


def _in_batches(picks: np.ndarray) -> list[np.ndarray]:
    return [picks[at : at + FORWARD_BATCH] for at in range(0, len(picks), FORWARD_BATCH)]
