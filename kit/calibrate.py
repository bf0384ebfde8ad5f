"""Refit a model's calibration and thresholds to a site's own labels."""

import logging
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from kit import cli, outputs
from kit.datasets.accession import join_export
from kit.datasets.loading import load_for_model, log_excluded
from kit.datasets.relabel import abnormal_truth
from kit.datasets.scan import count_unreadable
from kit.datasets.splits import stop_on_leaks
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.files import PathLike, as_paths
from kit.scoring.calibration import (
    fit_abnormality,
    fit_operating_points,
    patient_thresholds,
    stated_prevalence,
)
from kit.scoring.evaluation import evaluate_studies
from kit.scoring.results import Scored, frontal_in, record_in_bundle, score, seen_films
from kit.serving.bundle import MANIFEST_FILE, PATIENT_GRAPH, Bundle, write_bundle
from kit.serving.classifier import PATIENT_THRESHOLDS, Classifier
from kit.serving.gate import without_laterals
from kit.serving.manifest import AS_SHIPPED, Calibration, Manifest
from kit.serving.predictor import Reading
from kit.serving.seen import seen_files
from kit.systems import find_evaluator

log = logging.getLogger("kit.calibrate")


class Recalibrated(NamedTuple):
    bundle: Bundle
    unreadable: int


def calibrate(
    model: PathLike,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    prevalence: str = "data",
    specificity: float | None = None,
    sensitivity: float | None = None,
    where: Sequence[str] = (),
    uncertain: str = "mask",
    overwrite: bool = False,
    reports: PathLike | None = None,
) -> Recalibrated:
    """Write the same model to `out`, refitted on `val`, or on all of data without a split.

    Films that the model was trained on are left out, and so are their patients' other films.
    """
    classifier, out = Classifier(model), Path(out)
    old = classifier.manifest
    assert old.calibration
    goals = (
        old.calibration.specificity if specificity is None else specificity,
        old.calibration.sensitivity if sensitivity is None else sensitivity,
    )
    for name, goal in zip(("specificity", "sensitivity"), goals, strict=True):
        if not 0 < goal <= 1:
            raise KitError(f"{name} is {goal}; it must be above 0 and at most 1")
    inputs = classifier.bundle.folder, *as_paths(data)
    outputs.check([outputs.Output(out, outputs.Kind.BUNDLE)], inputs)
    if (out / MANIFEST_FILE).exists() and not overwrite:
        raise KitError(f"{out} holds a bundle; choose another --out, or pass --overwrite")
    data, _ = join_export(data, reports)
    studies = load_for_model(data, old.multiclass, old.labels, where, uncertain)
    stop_on_leaks(studies)
    table = studies.table
    # A source with no `val` offers its `train` films; `test` is never fitted to.
    has_val = (table["split"] == "val").groupby(table["source"]).transform("any")
    chosen = (table["split"] == "val") | (~has_val & (table["split"] != "test"))
    if not chosen.any():
        raise KitError("all of the data is in the test split, which is never calibrated on")
    scored = score(classifier, without_laterals(studies.select(chosen)))
    log_excluded(scored.left_out)
    site, readings = _not_trained_on(classifier.bundle, scored)
    manifest = _refit(classifier, site, readings, studies, prevalence, goals)
    record = seen_files((), site.table["film_hash"], [classifier.bundle])
    bundle = write_bundle(out, manifest, classifier.bundle.files() | record)
    testing = studies.select(~chosen)
    if (testing.in_split("test").table["left_out"] == "").any():
        metrics = evaluate_studies(
            Classifier(out), frontal_in(testing, "test"), "test", None, where
        )
        bundle = record_in_bundle(bundle, metrics)
    return Recalibrated(bundle, count_unreadable(scored.left_out))


def _not_trained_on(bundle: Bundle, scored: Scored) -> tuple[Studies, list[Reading]]:
    """The films that may set thresholds. On the others the model is too sure."""
    seen, patients = seen_films(bundle, scored.studies), scored.studies.patients()
    kept = ~np.isin(patients, patients[seen.trained])
    if not kept.any():
        raise KitError(
            "the model was trained on all of these films, or on their patients; calibrate it on "
            "other patients' films"
        )
    if not kept.all():
        log_excluded({"the model was trained on the film or its patient": int((~kept).sum())})
    if not seen.certain:
        log.warning("Which films the model was trained on is unknown; calibrate on none of them.")
    return scored.studies.select(kept), list(compress(scored.readings, kept))


def _refit(
    classifier: Classifier,
    site: Studies,
    readings: Sequence[Reading],
    listed: Studies,
    prevalence: str,
    goals: tuple[float, float],
) -> Manifest:
    bundle, old = classifier.bundle, classifier.manifest
    logits = np.array([reading.logits for reading in readings])
    judged = ((site.targets == 1).any() & (site.targets == 0).any()).to_numpy()
    if not judged.any():
        raise KitError(
            f"the data has both positives and negatives for none of {', '.join(old.labels)}"
        )
    refitted = judged | old.multiclass  # A softmax is refitted whole: its classes share one total.
    labels, kept = (list(compress(old.labels, which)) for which in (refitted, ~refitted))
    val = site.with_labels(labels)
    rates = stated_prevalence(prevalence, val, listed.with_labels(labels))
    fit = find_evaluator(old.system).fit_operating_points or fit_operating_points
    new = {point.label: point for point in fit(logits[:, refitted], val, rates, *goals)}
    if kept:
        log.warning("No positives or no negatives, so not refitted: %s", ", ".join(kept))
    for point in new.values():
        if not point.validated:
            log.warning("%s will not be called: %s", point.label, point.not_validated_because)
    points, details = [new.get(point.label, point) for point in old.operating_points], old.details
    if PATIENT_GRAPH in old.graphs:
        fitted = patient_thresholds(points, logits, bundle.graph(PATIENT_GRAPH), site, *goals)
        for kind, by_label in fitted[PATIENT_THRESHOLDS].items():
            earlier = details.get(PATIENT_THRESHOLDS, {}).get(kind, {})
            by_label |= {label: earlier[label] for label in kept if label in earlier}
        details = details | fitted
    calibration = Calibration(
        sources=site.sources,
        films=len(site),
        specificity=goals[0],
        sensitivity=goals[1],
        not_refitted=kept,
    )
    details = {name: value for name, value in details.items() if name not in AS_SHIPPED}
    changes: dict[str, object] = {
        "operating_points": points,
        "calibration": calibration,
        "details": details,
    }
    if old.abnormality:
        evidence = np.array(list(map(classifier.abnormality_logit, readings)))
        truth = abnormal_truth(site, or_any_label=not kept).to_numpy()
        changes["abnormality"] = fit_abnormality(evidence, truth) or old.abnormality
    return old.model_copy(update=changes | {"evaluations": []})  # Those were of the old thresholds.


def _command(
    model: cli.Model,
    data: cli.Data,
    out: Annotated[Path, typer.Option(help="The folder for the new bundle.")],
    prevalence: Annotated[
        str, typer.Option(help="data, table, or rates such as mass=0.05,nodule=0.06.")
    ] = "data",
    specificity: Annotated[float | None, typer.Option(help="For 'present'.")] = None,
    sensitivity: Annotated[float | None, typer.Option(help="For 'absent'.")] = None,
    where: cli.Where = None,
    uncertain: cli.UncertainAs = "mask",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a bundle.")] = False,
    reports: cli.Reports = None,
) -> None:
    """Write the same model, with calibration and thresholds refitted to your labels."""
    goals = prevalence, specificity, sensitivity
    result = calibrate(model, data, out, *goals, where or (), uncertain, overwrite, reports)
    print(result.bundle.folder)
    raise typer.Exit(cli.SOME_REFUSED if result.unreadable else cli.DONE)


if __name__ == "__main__":
    cli.run(_command)
