"""Distillation: other bundles' soft targets for each training image, mixed into its labels."""

from collections.abc import Collection
from functools import cache

import numpy as np
from scipy.special import expit, logit

from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.imaging.preprocess import resize
from kit.imaging.reader import read_film
from kit.scoring.calibration import label_rates
from kit.scoring.metrics import mean_of_known
from kit.serving.classifier import FURTHER_LOGITS, Classifier
from kit.training.settings import Settings


def open_teachers(settings: Settings, multiclass: bool) -> list[Classifier]:
    teachers = [Classifier(name.strip()) for name in settings.teachers.split(",") if name.strip()]
    for teacher in teachers:
        if multiclass or teacher.manifest.multiclass:
            raise KitError("teachers work between models of findings, not of classes")
        theirs = teacher.manifest.preprocessing
        ours = settings.preprocessing().model_copy(update={"size": theirs.size})
        if settings.teachers_see == "augmented" and not ours.suits(theirs):
            raise KitError(f"the teacher {teacher.bundle.folder} needs these settings: {theirs}")
    return teachers


class Distiller:
    def __init__(
        self, teachers: list[Classifier], studies: Studies, weight: float, further: Collection[str]
    ) -> None:
        """A teacher need not know the `further` targets."""
        for teacher in teachers:
            if missing := set(studies.labels) - {*teacher.labels, *further}:
                raise KitError(f"the teacher {teacher.bundle.folder} lacks {min(missing)}")
        self.teachers, self.labels, self.weight = teachers, studies.labels, weight
        rates = logit(label_rates(studies.in_split("train")))
        self.log_odds = dict(zip(self.labels, rates, strict=True))
        self.paths, self.of_film = studies.table["path"], cache(self._of_film)

    def of_image(self, image: np.ndarray) -> np.ndarray:
        """The teachers' mean evidence, as probabilities at the training data's own rates."""
        each = []
        for teacher in self.teachers:
            side = teacher.manifest.preprocessing.size
            outputs = teacher.forward(resize(image, side, side))
            each.append(self._logits(teacher, outputs["logits"], outputs.get(FURTHER_LOGITS)))
        return _mean_probabilities(each)

    def _of_film(self, row: int) -> np.ndarray:
        """The same for the original film, with all the detail that each teacher can use."""
        side = max(teacher.manifest.preprocessing.least_side for teacher in self.teachers)
        film = read_film(self.paths[row], side).shared()
        readings = ((teacher, teacher.read(film)) for teacher in self.teachers)
        return _mean_probabilities(
            [self._logits(t, r.logits, r.further_logits) for t, r in readings]
        )

    def blend(self, targets: np.ndarray, soft_targets: np.ndarray) -> np.ndarray:
        blended = targets + self.weight * np.nan_to_num(soft_targets - targets)
        return np.where(np.isnan(targets), soft_targets, blended)

    def _logits(
        self, teacher: Classifier, logits: np.ndarray, further: np.ndarray | None
    ) -> list[float]:
        by_label = teacher.by_further_target(further) | {
            p.label: score * p.scale + p.bias - logit(p.prevalence) + self.log_odds[p.label]
            for p, score in zip(teacher.manifest.operating_points, logits, strict=True)
            if p.label in self.log_odds
        }
        return [by_label.get(label, np.nan) for label in self.labels]


def _mean_probabilities(logits: list[list[float]]) -> np.ndarray:
    return expit(mean_of_known(np.array(logits))).astype(np.float32)
