"""A trained fusion → the text graphs, the heads, and the classifier that it is based on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import safetensors.numpy

from kit.datasets.studies import Studies
from kit.parallel import ordered_map
from kit.scoring.calibration import fit_operating_points
from kit.serving import fusion
from kit.serving.bundle import WEIGHTS_FILE, Runner
from kit.serving.classifier import Classifier
from kit.serving.decisions import activate
from kit.systems.fusion.model import Networks, starting_networks
from kit.systems.fusion.texts import TextVectors
from kit.training import weights
from kit.training.bundling import Contents, describe_calibration, export_classifier, write_contents
from kit.training.export import Exported, export_smallest
from kit.training.optimizers import dtype_policy
from kit.training.pipeline import PreparedFilms


class Fitted(NamedTuple):
    networks: Networks
    start: weights.Start
    vectors: TextVectors
    studies: Studies
    films: PreparedFilms
    val_reports: list[str]  # As wrong and as missing as in training.
    prevalence: Mapping[str, float]


def export_fusion(fitted: Fitted, preset: str, cache: Path) -> Contents:
    settings, studies, text_model = fitted.networks.settings, fitted.studies, fitted.vectors.model
    with dtype_policy("float32"):  # Whatever it was trained in.
        networks = starting_networks(settings, studies.labels, text_model.spec.width, fitted.start)
    before, trained = map(weights.values_of, (networks.extractor.model(), fitted.networks.whole()))
    weights.assign(networks.whole(), trained)
    fitted = fitted._replace(networks=networks)
    is_unchanged = all(np.array_equal(before[n], trained[n]) for n in before.keys() & trained)
    encoder, vector, heads = (is_unchanged and _parent_encoder(fitted)) or _own_encoder(
        fitted, preset, cache / "encoder"
    )
    val, prepared = studies.in_split("val"), fitted.films.read(studies.rows_in("val"))
    images = np.array([outputs[vector] for outputs in ordered_map(encoder.forward, prepared)])
    image_part = images @ heads["fusion"]
    graphs = _export_text(fitted, image_part)
    logits = image_part + graphs[fusion.TEXT_GRAPH].logits
    goals = fitted.prevalence, settings.specificity, settings.sensitivity
    flag_goals = fitted.prevalence, settings.flag_specificity, settings.flag_sensitivity
    image_points = fit_operating_points(images @ heads["image"], val, *flag_goals)
    return Contents(
        settings.without_paths(),
        settings.preprocessing(),
        studies,
        graphs,
        {
            fusion.HEADS_FILE: safetensors.numpy.save(heads),
            fusion.TOKENIZER_FILE: text_model.tokenizer.json.encode(),
            WEIGHTS_FILE: weights.to_store(networks.fusion.model()),
        },
        fit_operating_points(logits, val, *goals),
        describe_calibration(val, settings),
        {
            "image_vector": vector,
            "image_rules": [point.model_dump() for point in image_points],
            "scores": networks.scores,
            "text_origin": text_model.origin.model_dump(),
            "text_width": text_model.spec.width,
            "text_positions": text_model.spec.positions,
        },
        fitted.start.origin,
        base_model=encoder.bundle,
    )


# The classifier that encodes the film, which of its outputs is taken, and the heads on that.
_Encoder = tuple[Classifier, str, dict[str, np.ndarray]]


def _parent_encoder(fitted: Fitted) -> _Encoder | None:
    """If the starting bundle computes what the image network does, one pass of it serves both."""
    networks, settings = fitted.networks, fitted.networks.settings
    for parent in fitted.start.bundles:
        theirs = parent.manifest
        found = theirs.system, theirs.settings.get("pooling_sharpness")
        is_alike = found == ("chexnet", settings.pooling_sharpness)
        if is_alike and settings.preprocessing().suits(theirs.preprocessing):
            layers = {"image": networks.heads["image"], "fusion": networks.heads["fusion_image"]}
            heads = {name: layer.kernel.numpy() for name, layer in layers.items()}
            return Classifier(parent.folder), "logits" if networks.by_scores else "features", heads
    return None


def _own_encoder(fitted: Fitted, preset: str, folder: Path) -> _Encoder:
    networks, start = fitted.networks, fitted.start
    model = replace(networks.fusion, auxiliary=None).served_model()
    data = fitted.studies, fitted.films, fitted.prevalence
    contents = replace(export_classifier(model, networks.settings, *data), origin=start.origin)
    bundle = write_contents(contents, "chexnet", preset, start.bundles, folder)
    same = np.eye(len(networks.labels), dtype=np.float32)
    return Classifier(bundle.folder), "logits", {"image": same, "fusion": same}


def _export_text(fitted: Fitted, image_part: np.ndarray) -> dict[str, Exported]:
    settings, vectors, reports = fitted.networks.settings, fitted.vectors, fitted.val_reports
    assert fitted.networks.fusion.auxiliary
    reference = vectors.through(fitted.networks.fusion.auxiliary, reports)

    def difference(logits: np.ndarray) -> float:
        ours, floats = activate(image_part + np.array([logits, reference]), multiclass=False)
        return float(np.abs(ours - floats).mean())

    def read(graph: Runner, report_vectors: np.ndarray) -> np.ndarray:
        return fusion.read_vectors(graph, report_vectors, settings.lstm_width, settings.neighbours)

    def run_context(graph: Runner) -> np.ndarray:
        return np.array([read(graph, vectors.batch([report])[0]) for report in reports])

    context = export_smallest(fitted.networks.chunk_model(), run_context, difference, ["float32"])
    lstm, none = Runner(context.content), np.zeros((0, vectors.model.spec.width))

    def run_both(graph: Runner) -> np.ndarray:
        def one(report: str) -> np.ndarray:
            encoded = (fusion.encode_window(graph, window) for window in vectors.windows(report))
            return read(lstm, np.concatenate([none, *encoded]))

        return np.array(list(ordered_map(one, reports)))

    ids = keras.Input((None,), batch_size=1, dtype="int32", name="ids")
    text_encoder = keras.Model({"ids": ids}, {"vectors": vectors.model.frozen(ids)})
    return {
        fusion.CONTEXT_GRAPH: context,
        fusion.TEXT_GRAPH: export_smallest(text_encoder, run_both, difference),
    }
