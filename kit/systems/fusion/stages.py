"""Trains the five classifiers in order on one split, and scores each as it ends."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np

from kit.datasets.studies import Studies
from kit.parallel import in_chunks
from kit.scoring.fusion_scores import Logits, Texts, with_image
from kit.systems.fusion.networks import Networks, starting_networks
from kit.systems.fusion.settings import CLASSIFIERS
from kit.systems.fusion.texts import TrainingReports
from kit.training import weights
from kit.training.films import PreparedFilms
from kit.training.findings import masked_loss
from kit.training.network import Network, Objective
from kit.training.pipeline import FORWARD_BATCH, Pipeline
from kit.training.precision import dtype_policy
from kit.training.stage import Batch, Picks, Stage, first_draws
from kit.training.validation import score_batches

if TYPE_CHECKING:
    from kit.systems.fusion.run import FusionRun

Tensors = Mapping[str, np.ndarray]


class Fold(NamedTuple):
    """One split of the films. Rows are those of the usable studies."""

    listed: Studies  # With every finding, so that reports can be matched.
    studies: Studies  # The usable ones, with the labels to learn.
    films: PreparedFilms
    reports: TrainingReports
    scored_rows: np.ndarray
    scored_texts: Texts


class Result(NamedTuple):
    weights: Tensors
    logits: Logits
    maps: np.ndarray | None
    seconds: float


def train_five(run: "FusionRun", fold: Fold, prefix: str, cache: Path) -> dict[str, Result]:
    settings = run.settings
    keras.utils.set_random_seed(settings.seed)
    with dtype_policy(settings.precision):
        networks = starting_networks(settings, fold.studies.labels, run.text_model.spec.width)
    whole, results = networks.whole(), dict[str, Result]()
    untrained = weights.values_of(whole)
    for name in CLASSIFIERS:
        if name not in ("image", "report"):
            from_singles = name != "early" or settings.early_from_singles
            weights.assign(whole, results["report"].weights if from_singles else untrained)
            networks.start_fusion_head()
        networks.choose_what_trains(name)
        stage = _stage(run, name, networks, fold, cache)
        history = run.fit(f"{prefix}{name}", stage, settings.of_stage(name))
        scores = _score(run, name, networks, fold)
        results[name] = Result(weights.values_of(whole), *scores, history["seconds"].iloc[-1])
    return results


def _stage(run: "FusionRun", name: str, networks: Networks, fold: Fold, cache: Path) -> Stage:
    training, val = (fold.studies.rows_in(split) for split in ("train", "val"))
    truth, losses = fold.studies.truth.to_numpy(), {"logits": masked_loss}

    def report_batch(picks: Picks) -> Batch:
        texts, stated = fold.reports.drawn(picks)
        return run.vectors.batch(texts), {"logits": stated}

    def validate() -> dict[str, float]:
        batches = map(report_batch, in_chunks(first_draws(val), run.settings.batch_size))
        return score_batches(networks.report, batches, masked_loss)

    if name == "report":
        return Stage(networks.report, losses, lambda _: training, report_batch, validate)
    objective = Objective(losses, lambda row, _: {"logits": truth[row]}, lambda _: training)
    if name != "image":
        objective = replace(objective, side=lambda picks: report_batch(picks)[0])
    pipeline = Pipeline(fold.films, objective, run.settings.of_stage(name), val, None)
    return pipeline.stage(networks.image if name == "image" else networks.fusion, cache)


def _score(
    run: "FusionRun", name: str, networks: Networks, fold: Fold
) -> tuple[Logits, np.ndarray | None]:
    if name == "report":
        return fold.scored_texts.scored(partial(run.vectors.through, networks.report)), None
    network = networks.image if name == "image" else networks.fusion
    logits, maps = _look(network, fold)
    if network.side is None:
        return Logits(logits, logits), maps
    text = fold.scored_texts.scored(partial(run.vectors.through, network.side))
    return with_image(text, logits), maps


def _look(network: Network, fold: Fold) -> tuple[np.ndarray, np.ndarray]:
    """The image's part of the logits, and the first label's maps, for the scored films."""
    model = replace(network, side=None).model()
    outputs = [
        model.predict_on_batch(x) for x in fold.films.inputs(fold.scored_rows, FORWARD_BATCH)
    ]
    logits, maps = (np.concatenate([out[name] for out in outputs]) for name in ("logits", "maps"))
    return logits, maps[..., 0].astype(np.float32)
