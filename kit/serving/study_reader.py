"""Reads a study with all the models: the gate, quality, findings, anatomy, the draft and fusion."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count

from kit.datasets.inputs import Input
from kit.datasets.patient import Patient
from kit.errors import KitError
from kit.files import SHIPPED, PathLike
from kit.imaging.film import Film
from kit.labels import FINDINGS, snake_case
from kit.serving.anatomy import Segmenter
from kit.serving.bundle import (
    ENCODER_FOLDER,
    IN_RUN_FOLDER,
    MAIN_GRAPH,
    Bundle,
    open_bundle,
    shipped,
)
from kit.serving.classifier import Classifier, open_encoder
from kit.serving.examination import Examiner
from kit.serving.findings import list_findings
from kit.serving.fusion import Fused, Fusion, find_disagreements
from kit.serving.gate import ALLOWANCE, allowance_of, gate_for
from kit.serving.manifest import ENSEMBLE
from kit.serving.predictor import REFUSED, synthetic_cautions
from kit.serving.quality import QualityChecker
from kit.serving.report import Draft, Facts, Reporter, fixed_draft
from kit.serving.study import StudyFilms, encode_study, strongest_of
from kit.serving.study_reading import StudyReading
from kit.text.limits import check_report_size

USUAL = (ENSEMBLE, "quality", "report", "fusion", "anatomy")  # The places that a model can take.


class StudyReader:
    """Safe to share between threads. It keeps no film and no result.

    A quality, anatomy, report or fusion model among `models` replaces the shipped one, and an
    ensemble or a chexnet with the 14 findings replaces the ensemble. Any other is an additional
    model. The gate lets through the films that any of them was trained on, and at least those
    within `allowance` of its threshold.
    """

    def __init__(self, models: Sequence[PathLike] = (), allowance: float = 0) -> None:
        given, additional = sort_models(models)
        self.bundles = {name: given.get(name) or open_bundle(shipped(name)) for name in USUAL}
        self.additional_models = {name: Classifier(b.folder) for name, b in additional.items()}
        self._manifests = [b.manifest for b in (*self.bundles.values(), *additional.values())]
        self._least_side = max(manifest.preprocessing.least_side for manifest in self._manifests)
        self._has_own_classifier = ENSEMBLE in given or "report" in given
        if "report" in given and ENSEMBLE not in given:
            self.classifier = open_encoder(given["report"])
        else:
            self.classifier = Classifier(self.bundles[ENSEMBLE].folder)
        widest, self._check = self._allowance(allowance), None
        if widest is not None:
            self._check = gate_for(self.classifier, widest)
        self.quality = QualityChecker(self.bundles["quality"].folder)
        self._examiner = Examiner(self.quality, Segmenter(self.bundles["anatomy"].folder))
        # The shipped decoder cannot write for a user's own classifier. Fixed sentences can.
        report = self.bundles["report"]
        usable = "report" in given or _is_based_on(report, self.classifier.bundle)
        self.reporter = Reporter(report.folder, self.classifier) if usable else None

    def identity(self) -> object:
        parts = [
            (m.checksums, m.operating_points, m.abnormality, m.preprocessing)
            for m in self._manifests
        ]
        return parts, [m.details for m in self._manifests], list(self.additional_models)

    def read(self, inputs: Sequence[Input], beam: int | None = None) -> StudyReading:
        """`inputs` are one study's files. If they have a report, it is compared with the films."""
        films = encode_study(self.classifier, inputs, self._check, self._least_side)
        study = StudyReading(list(inputs), films)
        if not films.frontals:
            return study
        frontals = [(outcome.film, outcome.patient) for outcome in films.frontals if outcome.film]
        additional = {
            name: list_findings(
                strongest_of([model.read(*one) for one in frontals]), model.manifest
            )
            for name, model in self.additional_models.items()
        }
        found = self._examiner.examine(films, self.classifier.manifest)
        study = replace(
            study,
            anatomy=found.anatomy,
            measured_film=found.measured_film,
            faults=found.faults,
            findings=found.findings,
            draft=self.draft(films, Facts.of(found), beam),
            additional_models=additional,
            cautions=list(dict.fromkeys(self._cautions(films, frontals) + found.anatomy.cautions)),
        )
        report = "\n\n".join(dict.fromkeys(given.report for given in inputs if given.report))
        if not report:
            return study
        try:
            check_report_size(report)
        except KitError as cause:
            return replace(study, cautions=[*study.cautions, f"The report was not read: {cause}."])
        return replace(study, fused=self.compare(films, report))

    def draft(self, films: StudyFilms, facts: Facts, beam: int | None = None) -> Draft:
        """Runs no encoder."""
        return self.reporter.draft(films, beam, facts) if self.reporter else fixed_draft(facts)

    def compare(self, films: StudyFilms, report: str) -> Fused:
        """Its flags follow the reading's own calls, so a report that agrees with those has none.

        Runs no encoder, unless fusion has one of its own.
        """
        images, encoder = films.readings, self.fusion.encoder
        if encoder.checksum != self.classifier.checksum:
            images = [encoder.read(outcome.film) for outcome in films.frontals if outcome.film]
        fused, points = self.fusion.fuse(images, report), self.classifier.manifest.operating_points
        film = films.together()
        flags = find_disagreements(fused.said, film.probabilities, points)
        flags += [one for one in fused.disagreements if one.label not in self.classifier.labels]
        return replace(fused, disagreements=flags, film_calls={**fused.film_calls, **film.called})

    @cached_property
    def fusion(self) -> Fusion:
        bundle = self.bundles["fusion"]
        # A fusion that was trained with a site's calibration keeps it, unless another is given.
        may_share = self._has_own_classifier or not (bundle.folder / ENCODER_FOLDER).is_dir()
        shares = may_share and _is_based_on(bundle, self.classifier.bundle)
        return Fusion(bundle.folder, self.classifier if shares else None)

    def _allowance(self, least: float) -> float | None:
        main = self.classifier.manifest
        if main.synthetic or main.details.get(ALLOWANCE, 0) is None:
            return None
        if any(m.synthetic and m.system == "chexnet" for m in self._manifests):
            return math.inf  # Phantoms are read, with a caution.
        # A film that only anatomy has learned from would still get the classifier's findings.
        classifying = (manifest for manifest in self._manifests if manifest.system != "anatomy")
        return max(least, *(allowance_of(manifest) or 0 for manifest in classifying))

    def _cautions(self, films: StudyFilms, frontals: list[tuple[Film, Patient]]) -> list[str]:
        cautions = synthetic_cautions(self._manifests)
        cautions += [caution for outcome in films.frontals for caution in outcome.cautions]
        cautions += [caution for one in frontals for caution in self.classifier.cautions(*one)]
        for name, model in self.additional_models.items():
            own = [caution for one in frontals for caution in model.cautions(*one)]
            if not model.manifest.synthetic and model.manifest.details.get(ALLOWANCE, 0) is None:
                own.append("The model was trained on other pictures than frontal chest films.")
            cautions += [f"{name}: {caution}" for caution in own if caution not in cautions]
        refused = [o.status for o in films.outcomes if o.status.startswith(REFUSED)]
        cautions += [f"Another file of this study was {status}." for status in refused]
        return cautions


def sort_models(models: Sequence[PathLike]) -> tuple[dict[str, Bundle], dict[str, Bundle]]:
    """Those that replace a shipped model, by its name, and the additional ones, by their names."""
    bundles = list({b.folder.resolve(): b for b in map(open_bundle, models)}.values())
    reports = [bundle for bundle in bundles if bundle.manifest.system == "report"]
    given: dict[str, Bundle] = {}
    others = []
    for bundle in bundles:
        place = system = bundle.manifest.system
        if system == "chexnet":  # A report model writes from its own classifier's findings.
            is_needed = any(_is_based_on(report, bundle) for report in reports)
            place = ENSEMBLE if is_needed or set(FINDINGS) <= set(bundle.manifest.labels) else ""
        if place not in USUAL:
            others.append(bundle)
        elif (rival := given.setdefault(place, bundle)) is not bundle:
            kind = system if rival.manifest.system == system else "findings"
            raise KitError(f"two {kind} models are given; choose one")
    systems = [*USUAL, "chexnet", *(bundle.manifest.system for bundle in others)]
    additional: dict[str, Bundle] = {}
    for bundle in others:
        system = bundle.manifest.system
        is_plain = systems.count(system) == 1 or bundle.folder.resolve().parent == SHIPPED.resolve()
        additional[system if is_plain else model_name(bundle, additional)] = bundle
    return given, additional


def model_name(bundle: Bundle, taken: Collection[str]) -> str:
    """Its system and its folder, as in `chexnet_my_run`."""
    folder = bundle.folder.resolve()
    run = folder.parent if folder.name == IN_RUN_FOLDER else folder
    name = f"{bundle.manifest.system}_{snake_case(run.name)}"
    return next(n for n in chain([name], (f"{name}_{at}" for at in count(2))) if n not in taken)


def _is_based_on(bundle: Bundle, classifier: Bundle) -> bool:
    needed, graph = bundle.manifest.base_model, classifier.manifest.graphs[MAIN_GRAPH]
    return needed is not None and needed.sha256 == classifier.manifest.checksums[graph.file]
