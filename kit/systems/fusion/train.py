"""Splits the pairs, trains the five classifiers on them in order, and scores each as it ends."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd

from kit.datasets.pairing import pools_of, with_texts
from kit.datasets.studies import Studies
from kit.datasets.tables import write_table
from kit.errors import KitError
from kit.imaging.heatmap import HeatMap
from kit.imaging.preprocess import Preprocessing
from kit.imaging.reader import read_film
from kit.networks.backbones import find_backbone
from kit.scoring.calibration import stated_prevalence
from kit.scoring.metrics import Metrics
from kit.serving.bundle import Bundle
from kit.serving.fusion import Fusion
from kit.systems.fusion.data import WrongReports
from kit.systems.fusion.evaluate import NO_REPORT, Comparison, evaluate_pairs, texts_for
from kit.systems.fusion.export import Fitted, export_fusion
from kit.systems.fusion.metrics import Logits, Texts, with_image
from kit.systems.fusion.model import Networks, starting_networks, untrained_model
from kit.systems.fusion.presets import CLASSIFIERS, PRESETS, FusionSettings
from kit.systems.fusion.texts import TextVectors, TrainingReports
from kit.training import weights
from kit.training.bundling import Contents
from kit.training.callbacks import multilabel_scores
from kit.training.losses import MaskedBinaryCrossentropy, sample_normals
from kit.training.network import MAPS, Network, Objective
from kit.training.optimizers import dtype_policy
from kit.training.paired import PairedRun, vocabulary_without_names
from kit.training.pipeline import Pipeline, PreparedFilms, prepare_films
from kit.training.run import split_to_score
from kit.training.stage import (
    FORWARD_BATCH,
    LOGITS,
    Batch,
    SampleIds,
    Stage,
    first_draws,
    held_out_rows,
)
from kit.training.text_model import open_text_model

_MAPPED_FILMS, _MAP_SIDE = 5, 320
_SINGLES = CLASSIFIERS[:2]


class Pairs(NamedTuple):
    """The films with their reports. Rows are those of the usable studies."""

    studies: Studies  # The usable ones, with the labels to learn.
    films: PreparedFilms
    reports: TrainingReports
    scored_rows: np.ndarray
    scored_texts: Texts


class Result(NamedTuple):
    weights: Mapping[str, np.ndarray]
    logits: Logits
    activation_maps: np.ndarray | None
    seconds: float


class FusionRun(PairedRun[FusionSettings]):
    name, settings_type, presets = "fusion", FusionSettings, PRESETS
    stage_names = CLASSIFIERS
    comparison: Comparison | None = None  # Once all five are trained.

    @classmethod
    def build_model(cls, settings: FusionSettings) -> keras.Model:
        return untrained_model(settings, settings.served)

    @classmethod
    def load_model(cls, settings: FusionSettings, bundle: Bundle) -> keras.Model:
        manifest, details = bundle.manifest, bundle.manifest.details
        networks = Networks(settings, manifest.labels, details["scores"], details["text_width"])
        weights.restore(networks.fusion, bundle)
        return networks.fusion.probability_model(manifest.operating_points)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.settings.preprocessing()

    @property
    def served_stage(self) -> str:
        return self.settings.served

    def open_sources(self) -> list[str]:
        settings = self.settings
        find_backbone(settings.backbone)
        if not settings.epochs:
            raise KitError("fusion needs epochs of 1 or more")
        self.start = weights.locate_start(settings)
        self.parents += self.start.bundles
        self.texts = self.studies().usable().table if self.reports is None else self.reports
        words = []
        if settings.text_weights == weights.RANDOM:  # Its tokenizer is made of these.
            words = vocabulary_without_names(self.texts, least_patients=3, limit=10_000).words
        self.text_model = open_text_model(settings.text_weights, words)
        return [self.start.origin.sha256, self.text_model.origin.sha256, self.reports_checksum()]

    def stages(self) -> Iterator[Stage]:
        settings, studies = self.settings, self.studies()
        if self.reports is None:
            studies = with_texts(studies, None, str, NO_REPORT)
        scanned, films = prepare_films(studies, self.preprocessing, self.cache / "films")
        texts = settings.by_sentence, self.cache / "text", self.texts["report"]
        self.vectors = TextVectors(self.text_model, *texts)
        self.pairs = pairs = self._pair(scanned, films)
        results = yield from self._five()
        self.comparison = Comparison(
            pairs.studies.select(np.isin(np.arange(len(pairs.studies)), pairs.scored_rows)),
            {name: result.logits for name, result in results.items()},
            {name: round(result.seconds, 1) for name, result in results.items()},
            {name: self._overlays(results[name].activation_maps) for name in ("image", "early")},
        )
        weights.assign(self.networks.whole(), results[settings.served].weights)

    def export(self) -> Contents:
        settings, pairs, studies = self.settings, self.pairs, self.pairs.studies
        if self.stage_for_fit in _SINGLES:
            raise KitError(f"a fusion bundle holds a fusion, not the {self.stage_for_fit} stage")
        table = self.listed.with_labels(studies.labels)
        prevalence = stated_prevalence(settings.prevalence, studies.in_split("train", "val"), table)
        val_reports = pairs.reports.drawn(first_draws(studies.rows_in("val")))[0]
        data = self.vectors, studies, pairs.films, val_reports, prevalence
        contents = export_fusion(Fitted(self.networks, self.start, *data), self.preset, self.cache)
        return replace(
            contents,
            settings=contents.settings | {"served": self.stage_for_fit or settings.served},
            details={**contents.details, "matched_with": self.matched_with()},
            other_sources=self.report_sources(studies),
        )

    def evaluate(self, bundle: Bundle, split: str, out: Path | None) -> Metrics:
        data = Fusion(bundle.folder), self.listed, self.reports
        metrics = evaluate_pairs(*data, split, out, self.comparison, self.where)
        if out and self.comparison:
            write_table(_paper_table(metrics["five"]), out / "classifiers.csv")
        return metrics

    def held_out(self) -> pd.DataFrame:
        """Adds the truth and the five classifiers' logits, by label."""
        assert self.comparison
        studies, classifiers, seconds, _ = self.comparison
        arrays = {"truth": studies.targets.to_numpy()}
        arrays |= {
            f"{n}/{k}": v for n, its in classifiers.items() for k, v in its._asdict().items()
        }
        named = (
            pd.DataFrame(a, columns=self.labels).add_prefix(f"{n}/") for n, a in arrays.items()
        )
        return pd.concat([super().held_out().assign(**seconds), *named], axis=1)

    def pool(self, held_out: pd.DataFrame) -> Metrics:
        """The paper's table, on the labels that every fold has."""
        labels = [name[6:] for name in held_out.filter(regex="^truth/")]
        labels = [label for label in labels if held_out[f"image/right/{label}"].notna().all()]

        def part(name: str) -> np.ndarray:
            return held_out[[f"{name}/{label}" for label in labels]].to_numpy(np.float32)

        patients = held_out["fold"].astype(str) + "/" + held_out["patient"].astype(str)
        table = held_out[["path"]].assign(patient_id=patients)
        studies = Studies.of(table, pd.DataFrame(part("truth"), columns=labels))
        logits = {
            name: Logits(part(f"{name}/right"), part(f"{name}/wrong")) for name in CLASSIFIERS
        }
        seconds = held_out.groupby("fold")[list(CLASSIFIERS)].first().sum().round(1).to_dict()
        five = Comparison(studies, logits, seconds, {}).scores()
        write_table(_paper_table(five), self.folder.path / "classifiers.csv")
        return {"five": five}

    def _pair(self, scanned: Studies, films: PreparedFilms) -> Pairs:
        settings = self.settings
        split = self.split(scanned.with_labels(settings.labels or scanned.labels))
        labels = self.with_learnable_labels(split).labels
        listed = scanned.assign(split=split.table["split"])
        if self.reports is not None:
            listed = with_texts(listed, self.reports, str, NO_REPORT)
            paired = (listed.table["left_out"] == "")[scanned.table["left_out"] == ""].to_numpy()
            films = films.select(paired)
        self.listed = listed  # With every finding, so that reports can be matched.
        self.record_split(listed.with_labels(labels))
        usable = listed.usable()
        pools = pools_of(usable.table if self.reports is None else self.reports)
        wrong, rows = WrongReports(usable, pools), usable.rows_in(split_to_score(usable))
        reports = TrainingReports(usable, labels, wrong, settings)
        texts = texts_for(usable, wrong, rows, labels)
        return Pairs(usable.with_labels(labels), films, reports, rows, texts)

    def _five(self) -> Generator[Stage, None, dict[str, Result]]:
        settings, width = self.settings, self.text_model.spec.width
        keras.utils.set_random_seed(settings.seed)
        with dtype_policy(settings.precision):
            self.networks = starting_networks(settings, self.labels, width, self.start)
        whole, results = self.networks.whole(), dict[str, Result]()
        untrained, wanted = weights.values_of(whole), self.stage_for_fit
        for name in (*self._starts_from(wanted), wanted) if wanted else CLASSIFIERS:
            if name not in _SINGLES:
                start = results["report"].weights if self._starts_from(name) else untrained
                weights.assign(whole, start)
                self.networks.start_fusion_head()
            yield self._stage(name)
            seconds = self.histories[name]["seconds"].iloc[-1]
            results[name] = Result(weights.values_of(whole), *self._score(name), seconds)
        return results

    def _starts_from(self, name: str) -> tuple[str, ...]:
        from_scratch = name in _SINGLES or (
            name == "early" and not self.settings.early_from_singles
        )
        return () if from_scratch else _SINGLES

    def _stage(self, name: str) -> Stage:
        pairs, settings, network = (
            self.pairs,
            self.settings.of_stage(name),
            self.networks.of_stage(name),
        )
        training, y_true = pairs.studies.rows_in("train"), pairs.studies.targets.to_numpy()
        losses = {LOGITS: MaskedBinaryCrossentropy(from_logits=True)}

        def report_batch(ids: SampleIds) -> Batch:
            texts, stated = pairs.reports.drawn(ids)
            return self.vectors.batch(texts), {LOGITS: stated}

        if name == "report":
            return Stage(
                name,
                settings,
                self.networks.report,
                losses,
                lambda _: training,
                report_batch,
                held_out_rows(pairs.studies),
                multilabel_scores,
                "sigmoid",
                held_out_batch_size=settings.batch_size,
            )
        objective = Objective(
            losses,
            lambda row, _: {LOGITS: y_true[row]},
            sample_normals(pairs.studies, settings.normal_ratio),
            skips_normals=bool(settings.normal_ratio),
        )
        if name != "image":
            objective = replace(objective, auxiliary=lambda ids: report_batch(ids)[0])
        return Pipeline(pairs.studies, pairs.films, objective, settings).stage(name, network)

    def _score(self, name: str) -> tuple[Logits, np.ndarray | None]:
        networks, texts = self.networks, self.pairs.scored_texts
        if name == "report":
            return texts.scored(partial(self.vectors.through, networks.report)), None
        network = networks.image if name == "image" else networks.fusion
        logits, maps = _forward(network, self.pairs)
        if network.auxiliary is None:
            return Logits(logits, logits), maps
        text = texts.scored(partial(self.vectors.through, network.auxiliary))
        return with_image(text, logits), maps

    def _overlays(self, maps: np.ndarray | None) -> list[np.ndarray]:
        """The first scored films that have the first label."""
        assert maps is not None
        pairs, overlays = self.pairs, []
        for at in np.flatnonzero(pairs.studies.targets.iloc[pairs.scored_rows, 0] == 1)[
            :_MAPPED_FILMS
        ]:
            row = pairs.scored_rows[at]
            film = read_film(pairs.studies.table["path"][row])
            if not film.burned_in_text:
                overlays.append(
                    HeatMap(maps[at], pairs.films.regions[row]).overlay(film.pixels, _MAP_SIDE)
                )
        return overlays


def _paper_table(five: Mapping[str, dict]) -> pd.DataFrame:
    rows = [
        {"wrong_share": share, "classifier": name}
        | {key: value for key, value in scores.items() if key != "by_label"}
        | {"roc_auc": scores["roc_auc"]["value"], "training_seconds": five["seconds"][name]}
        for share, classifiers in five["wrong_shares"].items()
        for name, scores in classifiers.items()
    ]
    return pd.DataFrame(rows)


def _forward(network: Network, pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """The image's part of the logits, and the first label's maps, for the scored films."""
    model = replace(network, auxiliary=None).model()
    outputs = [
        model.predict_on_batch(x) for x in pairs.films.inputs(pairs.scored_rows, FORWARD_BATCH)
    ]
    logits, maps = (np.concatenate([out[name] for out in outputs]) for name in (LOGITS, MAPS))
    return logits, maps[..., 0].astype(np.float32)


SYSTEM = FusionRun
