"""A bundle with the same graph and weights, and rules fitted to other data."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kit.datasets.loading import log_left_out
from kit.datasets.splits import stop_on_leaks
from kit.datasets.studies import Studies
from kit.datasets.survey import count_unreadable
from kit.errors import KitError
from kit.scoring.evaluation import evaluate_studies
from kit.scoring.results import record_in_bundle
from kit.scoring.scored import Scored, score
from kit.serving.bundle import MANIFEST_FILE, Bundle, write_bundle
from kit.serving.classifier import Classifier
from kit.serving.manifest import Calibration, Manifest
from kit.systems import use_part
from kit.training.calibration import stated_prevalence

log = logging.getLogger(__name__)


class Targets(NamedTuple):
    prevalence: str
    specificity: float
    sensitivity: float


class Recalibrated(NamedTuple):
    bundle: Bundle
    unreadable: int


def recalibrate(
    classifier: Classifier, studies: Studies, targets: Targets, out: Path, overwrite: bool
) -> Recalibrated:
    _check(targets, out, overwrite)
    stop_on_leaks(studies)
    table = studies.table
    # A source with no `val` offers its `train` films; `test` is never fitted to.
    has_val = (table["split"] == "val").groupby(table["source"]).transform("any")
    chosen = (table["split"] == "val") | (~has_val & (table["split"] != "test"))
    if not chosen.any():
        raise KitError("all of the data is in the test split, which is never calibrated on")
    scored = score(classifier, studies.select(chosen))
    log_left_out(scored.left_out)
    manifest = _refit(classifier.manifest, scored, studies, targets)
    bundle = write_bundle(out, manifest, classifier.bundle.files())
    testing = studies.select(~chosen)
    if (testing.in_split("test").table["left_out"] == "").any():
        bundle = record_in_bundle(bundle, evaluate_studies(Classifier(out), testing, "test", None))
    return Recalibrated(bundle, count_unreadable(scored.left_out))


def _check(targets: Targets, out: Path, overwrite: bool) -> None:
    for name in ("specificity", "sensitivity"):
        if not 0 < getattr(targets, name) <= 1:
            raise KitError(f"{name} is {getattr(targets, name)}; it must be above 0 and at most 1")
    if (out / MANIFEST_FILE).exists():
        if not overwrite:
            raise KitError(f"{out} holds a bundle; choose another --out, or pass --overwrite")
    elif out.exists() and any(out.iterdir()):
        raise KitError(f"{out} is not empty; choose another --out")


def _refit(old: Manifest, scored: Scored, listed: Studies, targets: Targets) -> Manifest:
    site = scored.studies
    judged = ((site.truth == 1).any() & (site.truth == 0).any()).to_numpy()
    if not judged.any():
        raise KitError(
            f"the data has both positives and negatives for none of {', '.join(old.labels)}"
        )
    # A softmax is refitted whole: its classes share one total.
    refitted = judged | old.exclusive
    logits = np.array([reading.logits for reading in scored.readings])[:, refitted]
    labels = list(site.truth.columns[refitted])
    site = site.with_labels(labels)
    prevalence = stated_prevalence(targets.prevalence, site, listed.with_labels(labels))
    wanted = prevalence, targets.specificity, targets.sensitivity
    fitted = use_part(old.system, "rules", logits, site, *wanted)
    new = {rule.label: rule for rule in fitted}
    kept = [label for label in old.labels if label not in new]
    if kept:
        log.warning("No positives or no negatives, so not refitted: %s", ", ".join(kept))
    for rule in fitted:
        if not rule.validated:
            log.warning("%s will not be called: %s", rule.label, rule.not_validated_because)
    calibration = Calibration(
        sources=site.sources,
        films=len(site),
        specificity=targets.specificity,
        sensitivity=targets.sensitivity,
        not_refitted=kept,
    )
    rules = [new.get(rule.label, rule) for rule in old.rules]
    # The old scores were those of the old thresholds.
    return old.model_copy(update={"rules": rules, "calibration": calibration, "evaluations": []})
