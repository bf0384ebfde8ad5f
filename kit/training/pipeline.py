"""The training films on disk, their augmented batches, and the frozen layers' outputs for them."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path

import keras
import numpy as np
from numpy.typing import DTypeLike

from kit.datasets.scan import scan
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import fingerprint, sha256
from kit.imaging.film import Film
from kit.imaging.preprocess import Preprocessing, Region, prepare, to_input
from kit.networks.backbones import find_backbone
from kit.parallel import in_chunks, ordered_map, progress
from kit.training.augment import AUGMENTATION_SETTINGS, Augmentation, sample_augmentation
from kit.training.callbacks import multiclass_scores, multilabel_scores
from kit.training.distribution import cluster
from kit.training.network import Network, Objective
from kit.training.settings import Settings
from kit.training.stage import (
    FORWARD_BATCH,
    LOGITS,
    Batch,
    MakeBatch,
    SampleIds,
    Stage,
    first_draws,
    held_out_rows,
    steps_per_epoch,
    training_ids,
)
from kit.training.teachers import Distiller

log = logging.getLogger(__name__)
_DISK_SHARE = 0.5


class ArrayFile:
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
        self.item_bytes = int(np.prod(shape)) * self.dtype.itemsize
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def __len__(self) -> int:
        """Whole arrays only, so one that a crash cut short is written again."""
        return self.path.stat().st_size // self.item_bytes

    def share_of_free_disk(self, count: int) -> float:
        """What growing to `count` arrays would take."""
        return (count - len(self)) * self.item_bytes / (shutil.disk_usage(self.path).free or 1)

    def write(self, position: int, arrays: np.ndarray) -> None:
        with self.path.open("r+b") as file:
            file.seek(int(position) * self.item_bytes)
            file.write(np.asarray(arrays, self.dtype).tobytes())

    def read(self, positions: Iterable[int]) -> np.ndarray:
        wanted = list(positions)
        arrays = np.empty((len(wanted), *self.shape), self.dtype)
        with self.path.open("rb") as file:
            for position, array in zip(wanted, arrays, strict=True):
                file.seek(int(position) * self.item_bytes)
                if file.readinto(array.view(np.uint8).data) < self.item_bytes:
                    raise KitError(f"{self.path} was cut short; run the same command again")
        return arrays


@dataclass(frozen=True)
class PreparedFilms:
    """Indexed by row of the usable studies."""

    file: ArrayFile
    positions: np.ndarray
    regions: list[Region]

    def read(self, rows: Iterable[int]) -> np.ndarray:
        return self.file.read(self.positions[list(rows)])

    def select(self, kept: np.ndarray) -> "PreparedFilms":
        return PreparedFilms(self.file, self.positions[kept], list(compress(self.regions, kept)))

    def inputs(self, rows: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(rows), batch_size):
            yield to_input(self.read(rows[start : start + batch_size]))


def prepare_films(
    studies: Studies, steps: Preprocessing, path: Path
) -> tuple[Studies, PreparedFilms]:
    """Scan the studies, and store each readable film as the network will see it."""
    file = ArrayFile(path, (steps.size, steps.size), np.uint8)
    position_of = np.cumsum(studies.table["left_out"].to_numpy() == "") - 1
    count = int((studies.table["left_out"] == "").sum())
    if file.share_of_free_disk(count) > 1:
        raise KitError(
            f"the prepared films need {count * file.item_bytes / 1e9:.2g} GB in {path.parent}; "
            "make room, or choose an --out on another disk"
        )
    regions: dict[int, Region] = {}

    def keep(row: int, film: Film) -> None:
        image, regions[row] = prepare(film.pixels, steps)
        file.write(position_of[row], image)

    scanned = scan(studies, keep, steps.least_side)
    rows = sorted(regions)
    return scanned, PreparedFilms(file, position_of[rows], [regions[row] for row in rows])


class Pipeline:
    """Which augmentation of which film makes each example."""

    def __init__(
        self,
        studies: Studies,
        films: PreparedFilms,
        objective: Objective,
        settings: Settings,
        distiller: Distiller | None = None,
    ) -> None:
        self.films, self.objective, self.settings = films, objective, settings
        self.held_out, self.distiller = held_out_rows(studies), distiller
        self._is_training = (studies.table["split"] == "train").to_numpy()
        self._soft_targets: dict[tuple[int, int], np.ndarray] = {}

    def stage(self, name: str, network: Network) -> Stage:
        settings, objective = self.settings, self.objective
        network.freeze(settings.trained_blocks)
        image, frozen_end = network.encoder.image, network.frozen_output(settings.trained_blocks)

        def cache_activations(folder: Path) -> MakeBatch | None:
            if not settings.cached_views or frozen_end is image:
                return None
            return self._cache_activations(keras.Model(image, frozen_end), folder)

        return Stage(
            name,
            settings,
            network.model(image, list(objective.losses)),
            objective.losses,
            objective.sampler,
            partial(self._batch, self._images),
            self.held_out,
            multiclass_scores if network.multiclass else multilabel_scores,
            network.activation,
            objective.loss_weights,
            objective.class_weight,
            find_backbone(settings.backbone).rate_factors,
            top=network.model(frozen_end, list(objective.losses)),
            cache_activations=cache_activations,
        )

    def _cache_activations(self, frozen: keras.Model, folder: Path) -> MakeBatch | None:
        """Batches that hold `frozen`'s outputs instead of images, if the disk has room."""
        schedule = self.objective.sampler, self.settings
        steps = islice(training_ids(*schedule), self.settings.epochs * steps_per_epoch(*schedule))
        own = [share for ids in steps for share in cluster().shares(ids)]
        keys = np.unique(self._keys(np.concatenate([first_draws(self.held_out["val"]), *own])))
        batches = in_chunks(np.c_[np.divmod(keys, self.settings.cached_views)], FORWARD_BATCH)
        path = folder / self._cache_name(frozen, keys, batches[0])
        cache = ArrayFile(path, frozen.output.shape[1:], frozen.output.dtype)
        if cache.share_of_free_disk(len(keys)) > _DISK_SHARE:
            log.warning(
                "Not caching the frozen layers: %.1f GB is over half the free disk space. "
                "Training will take longer.",
                len(keys) * cache.item_bytes / 1e9,
            )
            path.unlink()
            return None
        # Whole batches, so that a resumed run computes the same last digits.
        done = len(cache) // FORWARD_BATCH
        images = ordered_map(self._images, batches[done:])
        shown = progress(images, "Frozen layers", len(batches), done, unit="batch")
        for number, batch in enumerate(shown, start=done):
            cache.write(number * FORWARD_BATCH, frozen.predict_on_batch(batch))
        return partial(self._batch, lambda ids: cache.read(np.searchsorted(keys, self._keys(ids))))

    def _cache_name(self, frozen: keras.Model, keys: np.ndarray, sample: SampleIds) -> str:
        """Named by all that decides its contents, so runs can share it and it is never stale."""
        # The sample tells apart networks that have the same weights, such as two strides.
        outputs = frozen.predict_on_batch(self._images(sample))
        digest = hashlib.sha256()
        for array in (
            self.films.positions,
            self._is_training,
            keys,
            outputs,
            *frozen.get_weights(),
        ):
            digest.update(array.tobytes())
        decisive = {"seed", "cached_views", "normal_ratio", *AUGMENTATION_SETTINGS}
        views = self.settings.model_dump(include=decisive)
        return fingerprint(digest.hexdigest(), sha256(self.films.file.path), views)

    def _keys(self, ids: SampleIds) -> np.ndarray:
        """A number for each cached augmentation of each film."""
        return ids[:, 0] * self.settings.cached_views + ids[:, 1] % self.settings.cached_views

    def _numbers(self, ids: SampleIds) -> np.ndarray:
        """Of each example's augmentation. The film itself, 0, is never all that training sees."""
        limit = self.settings.cached_views
        numbers = ids[:, 1] % limit if limit else ids[:, 1]
        # A film that is seldom drawn would give its label away by being upright and sharp.
        if limit == 1 or self.objective.skips_normals:
            return numbers + self._is_training[ids[:, 0]]
        return numbers

    def _augmentations(self, ids: SampleIds) -> list[Augmentation]:
        pairs = zip(ids[:, 0], self._numbers(ids), strict=True)
        return [sample_augmentation(self.settings, row, number) for row, number in pairs]

    def _augmented(self, ids: SampleIds) -> np.ndarray:
        pairs = zip(self._augmentations(ids), self.films.read(ids[:, 0]), strict=True)
        return np.stack([augmentation.apply(image) for augmentation, image in pairs])

    def _images(self, ids: SampleIds) -> np.ndarray:
        return to_input(self._augmented(ids))

    def _batch(self, read: Callable[[SampleIds], np.ndarray], ids: SampleIds) -> Batch:
        each = [
            self.objective.targets(row, augmentation.from_film(self.films.regions[row]))
            for row, augmentation in zip(ids[:, 0], self._augmentations(ids), strict=True)
        ]
        targets = {name: np.stack([one[name] for one in each]) for name in each[0]}
        if self.distiller and self._is_training[ids[0, 0]]:
            targets[LOGITS] = self.distiller.blend(
                targets[LOGITS], self._teach(self.distiller, ids)
            )
        auxiliary = self.objective.auxiliary
        return [read(ids), auxiliary(ids)] if auxiliary else read(ids), targets

    def _teach(self, distiller: Distiller, ids: SampleIds) -> np.ndarray:
        if self.settings.teachers_see == "original":
            return np.array([distiller.of_film(row) for row in ids[:, 0]])
        # Only a limited set of augmentations comes round again.
        known = self._soft_targets if self.settings.cached_views else {}
        keys = list(zip(ids[:, 0], self._numbers(ids), strict=True))
        for key, sample in zip(keys, ids, strict=True):
            if key not in known:
                known[key] = distiller.of_image(self._augmented(sample[None])[0])
        return np.array([known[key] for key in keys])
