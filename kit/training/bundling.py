"""What a system exports → a bundle. This is the one place that writes a new manifest."""

import math
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import numpy as np

import kit
from kit.datasets.credits import SYNTHETIC_SOURCE, credit
from kit.datasets.relabel import abnormal_truth
from kit.datasets.studies import SPLITS, Studies
from kit.imaging.preprocess import Preprocessing
from kit.labels import ABNORMAL
from kit.parallel import ordered_map, progress
from kit.scoring.calibration import fit_abnormality, fit_operating_points, patient_thresholds
from kit.scoring.metrics import Metrics
from kit.scoring.results import record_in_bundle
from kit.serving.bundle import MAIN_GRAPH, PATIENT_GRAPH, Bundle, Runner, write_bundle
from kit.serving.classifier import FURTHER_LOGITS, FURTHER_TARGETS
from kit.serving.decisions import OperatingPoint, abnormality_logit, activate, calibrated
from kit.serving.gate import describe_films
from kit.serving.manifest import Calibration, Graph, Manifest, Source, WeightsSource
from kit.serving.seen import seen_files
from kit.training.export import Exported, export_smallest
from kit.training.pipeline import PreparedFilms
from kit.training.settings import Settings
from kit.training.stage import FORWARD_BATCH, LOGITS
from kit.training.weights import graph_origin


@dataclass(frozen=True)
class Contents:
    """A trained system, as it is served."""

    settings: dict[str, Any]
    preprocessing: Preprocessing
    studies: Studies  # The usable ones, with their split.
    graphs: Mapping[str, Exported]
    files: Mapping[str, bytes] = field(default_factory=dict)
    operating_points: Sequence[OperatingPoint] = ()
    calibration: Calibration | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    origin: WeightsSource = field(default_factory=lambda: WeightsSource(kind="random"))
    teachers: Sequence[Bundle] = ()
    base_model: Bundle | None = None  # The classifier that encodes the film for it.
    other_sources: Sequence[Source] = ()
    abnormality: OperatingPoint | None = None
    originals: Studies | None = None  # The user's films, if `studies` holds copies of them.


def publish(draft: Bundle, evaluate: Callable[[Bundle], Metrics], folder: Path) -> Bundle:
    """Nothing appears at `folder` before it is whole, with its scores."""
    scored = record_in_bundle(draft, evaluate(draft))
    return write_bundle(folder, scored.manifest, scored.files())


def write_contents(
    contents: Contents, system: str, preset: str, parents: Sequence[Bundle], folder: Path
) -> Bundle:
    """`parents` are the bundles that it started from, learned from or is based on."""
    studies, base_model = contents.studies, contents.base_model
    originals, details = contents.originals or studies, dict(contents.details)
    files = {f"{name}.tflite": graph.content for name, graph in contents.graphs.items()}
    graphs = {
        name: Graph(file=file, precision=graph.precision, difference_from_float=graph.difference)
        for file, (name, graph) in zip(files, contents.graphs.items(), strict=True)
    }
    if base_model:
        files |= base_model.as_encoder()
    else:
        details |= _describe_ages(studies.in_split("train"))
        if SYNTHETIC_SOURCE not in studies.sources:
            details |= describe_films(originals.in_split("train").table["path"].tolist())
    trained, tuned = (
        {film for part in (studies, originals) for film in part.in_split(split).table["film_hash"]}
        for split in ("train", "val")
    )
    manifest = Manifest(
        system=system,
        preset=preset,
        settings=contents.settings,
        multiclass=studies.multiclass,
        preprocessing=contents.preprocessing,
        operating_points=list(contents.operating_points),
        abnormality=contents.abnormality,
        calibration=contents.calibration,
        graphs=graphs,
        origin=contents.origin,
        teachers=list(map(graph_origin, contents.teachers)),
        base_model=graph_origin(base_model) if base_model else None,
        details=details,
        sources=[*(_describe_source(studies, n) for n in studies.sources), *contents.other_sources],
        versions=_versions(),
    )
    files |= {**contents.files, **seen_files(trained, tuned, parents)}
    return write_bundle(folder, manifest, files)


def export_classifier(
    model: keras.Model,
    settings: Settings,
    studies: Studies,
    films: PreparedFilms,
    prevalence: Mapping[str, float],
    fit_points: Callable[..., list[OperatingPoint]] = fit_operating_points,
    patient: keras.Model | None = None,
    further: Sequence[str] = (),
    with_abnormality: bool = False,
) -> Contents:
    """Export `model`, which gives named `logits`, and calibrate what is served on `val`.

    `further` names its further logits.
    """
    val, rows = studies.in_split("val"), studies.rows_in("val")
    goals = settings.specificity, settings.sensitivity
    count = math.ceil(len(rows) / FORWARD_BATCH)
    batches = progress(films.inputs(rows, FORWARD_BATCH), "Float model", count, unit="batch")
    reference = np.concatenate([model.predict_on_batch(batch)[LOGITS] for batch in batches])

    def run_on_val(run: Runner) -> np.ndarray:
        """The labels' logits, and then the further ones."""
        images = (batch[0] for batch in films.inputs(rows, 1))
        each = progress(ordered_map(run, images), "Served graph", len(rows))
        return np.array([[*one[LOGITS], *one.get(FURTHER_LOGITS, ())] for one in each])

    def difference(all_logits: np.ndarray) -> float:
        """As served, and also before calibration: a low prevalence would hide any difference."""
        logits = all_logits[:, : len(val.labels)]
        points, pair = fit_points(logits, val, prevalence, *goals), np.array([logits, reference])
        both = (calibrated(pair, points, val.multiclass), activate(pair, val.multiclass))
        return max(float(np.abs(ours - floats).mean()) for ours, floats in both)

    graphs = {MAIN_GRAPH: export_smallest(model, run_on_val, difference)}
    details: dict[str, Any] = {FURTHER_TARGETS: list(further)} if further else {}
    logits, further_logits = np.hsplit(graphs[MAIN_GRAPH].logits, [len(val.labels)])
    points = fit_points(logits, val, prevalence, *goals)
    if patient is not None:
        graphs[PATIENT_GRAPH] = _export_patient(patient, val, logits)
        served = Runner(graphs[PATIENT_GRAPH].content)
        details |= patient_thresholds(points, logits, served, val, *goals)
    abnormal = dict(zip(further, further_logits.T, strict=True)).get(ABNORMAL)
    evidence = abnormality_logit(logits, abnormal)
    truth = abnormal_truth(val, or_any_label=True).to_numpy()
    return Contents(
        settings.without_paths(),
        settings.preprocessing(),
        studies,
        graphs,
        operating_points=points,
        calibration=describe_calibration(val, settings),
        details=details,
        abnormality=fit_abnormality(evidence, truth) if with_abnormality else None,
    )


def describe_calibration(val: Studies, settings: Settings) -> Calibration:
    goals = settings.model_dump(include={"specificity", "sensitivity"})
    return Calibration(sources=val.sources, films=len(val), **goals)


def _export_patient(patient: keras.Model, val: Studies, image_logits: np.ndarray) -> Exported:
    vectors = np.array([known.vector(val.labels) for known in val.patient_data()])
    model = keras.Model(patient.input, {LOGITS: patient.output})
    reference = activate(image_logits + patient.predict(vectors, verbose=0), multiclass=False)
    return export_smallest(
        model,
        lambda run: np.array([run(vector)[LOGITS] for vector in vectors]),
        lambda logits: float(np.abs(activate(image_logits + logits, False) - reference).mean()),
    )


def _describe_ages(training: Studies) -> dict[str, list[int]]:
    """The whole years that 99% of the films lie between, if most have an age."""
    ages = training.table["age"]
    if ages.notna().mean() < 0.5:
        return {}
    return {"ages": [math.floor(ages.quantile(0.005)), math.ceil(ages.quantile(0.995))]}


def _describe_source(studies: Studies, name: str) -> Source:
    source = studies.select(studies.table["source"] == name)
    positives = (source.in_split("train", "val").targets == 1).sum()
    return Source(
        name=name,
        terms=credit(name),
        films={split: len(source.in_split(split)) for split in SPLITS},
        positives={str(label): int(count) for label, count in positives.items() if count},
    )


def _versions() -> dict[str, str]:
    libraries = ("keras", keras.backend.backend(), "ai-edge-litert", "numpy")
    own = {"cxr-kit": kit.__version__, "python": platform.python_version()}
    return own | {name: version(name) for name in libraries}
