"""A trained network → a calibrated bundle."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

import kit
from kit.datasets.credits import credit
from kit.datasets.studies import SPLITS, Studies
from kit.networks.layers import named_weights
from kit.parallel import ordered_map, progress
from kit.serving.bundle import MAIN_GRAPH, PATIENT_GRAPH, WEIGHTS_FILE, Bundle, write_bundle
from kit.serving.calls import LabelRule, activate, calibrated
from kit.serving.manifest import Calibration, Graph, Manifest, Origin, Source
from kit.serving.runner import Runner
from kit.training import weights
from kit.training.calibration import fit_rules
from kit.training.export import Exported, export_smallest
from kit.training.films import PreparedFilms
from kit.training.pipeline import FORWARD_BATCH
from kit.training.precision import dtype_policy
from kit.training.settings import Settings
from kit.training.stage import Network, System


@dataclass(frozen=True)
class Trained:
    system: System[Any]
    preset: str
    settings: Settings
    origin: Origin
    teachers: list[Origin]
    network: Network


def package(
    trained: Trained,
    studies: Studies,
    films: PreparedFilms,
    prevalence: Mapping[str, float],
    folder: Path,
) -> Bundle:
    settings, val = trained.settings, studies.in_split("val")
    network = _in_float32(trained, len(studies.labels))
    exported, rules = _export(network, settings, val, films, studies.rows_in("val"), prevalence)
    graphs = {MAIN_GRAPH: exported}
    if network.patient is not None:
        graphs[PATIENT_GRAPH] = _export_patient(network.patient, val, exported.logits)
    files = {f"{name}.tflite": graph.content for name, graph in graphs.items()}
    files[WEIGHTS_FILE] = safetensors.numpy.save(weights.to_store(network, trained.origin))
    manifest = Manifest(
        system=trained.system.name,
        preset=trained.preset,
        settings=settings.without_paths(),
        exclusive=studies.exclusive,
        preprocessing=settings.preprocessing(),
        rules=rules,
        calibration=Calibration(
            sources=val.sources,
            films=len(val),
            specificity=settings.specificity,
            sensitivity=settings.sensitivity,
        ),
        graphs={
            name: Graph(
                file=f"{name}.tflite", precision=g.precision, difference_from_float=g.difference
            )
            for name, g in graphs.items()
        },
        origin=trained.origin,
        teachers=trained.teachers,
        sources=[_describe_source(studies, name) for name in studies.sources],
        versions=_versions(),
    )
    return write_bundle(folder, manifest, files)


def _in_float32(trained: Trained, label_count: int) -> Network:
    with dtype_policy("float32"):
        network = trained.system.network(trained.settings, label_count)
    weights.assign(network.model(), named_weights(trained.network.model()))
    if trained.settings.epochs:
        network.freeze(trained.settings.trained_blocks)
    return network


def _export(
    network: Network,
    settings: Settings,
    val: Studies,
    films: PreparedFilms,
    rows: np.ndarray,
    prevalence: Mapping[str, float],
) -> tuple[Exported, list[LabelRule]]:
    model = network.served_model()
    batches = progress(
        films.inputs(rows, FORWARD_BATCH),
        "Float model",
        -(-len(rows) // FORWARD_BATCH),
        unit="batch",
    )
    reference = np.concatenate([model.predict_on_batch(batch)["logits"] for batch in batches])

    def rules_for(logits: np.ndarray) -> list[LabelRule]:
        return fit_rules(logits, val, prevalence, settings.specificity, settings.sensitivity)

    def run_on_val(run: Runner) -> np.ndarray:
        logits = ordered_map(lambda batch: run(batch[0])["logits"], films.inputs(rows, 1))
        return np.array(list(progress(logits, "Served graph", len(rows))))

    def difference(logits: np.ndarray) -> float:
        """As served, and also before calibration: a low prevalence would hide any difference."""
        rules, pair = rules_for(logits), np.array([logits, reference])
        both = (calibrated(pair, rules, val.exclusive), activate(pair, val.exclusive))
        return max(float(np.abs(ours - floats).mean()) for ours, floats in both)

    exported = export_smallest(model, run_on_val, difference)
    return exported, rules_for(exported.logits)


def _export_patient(patient: keras.Model, val: Studies, image_logits: np.ndarray) -> Exported:
    vectors = np.array([known.vector(val.labels) for known in val.patient_data()])
    model = keras.Model(patient.input, {"logits": patient.output})
    reference = activate(image_logits + patient.predict(vectors, verbose=0), exclusive=False)
    return export_smallest(
        model,
        lambda run: np.array([run(vector)["logits"] for vector in vectors]),
        lambda logits: float(np.abs(activate(image_logits + logits, False) - reference).mean()),
    )


def _describe_source(studies: Studies, name: str) -> Source:
    source = studies.select(studies.table["source"] == name)
    positives = (source.in_split("train", "val").truth == 1).sum()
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
