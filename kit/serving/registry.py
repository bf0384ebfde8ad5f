"""Any bundle → the predictor that users get."""

from pkgutil import resolve_name
from typing import Any

from kit.errors import KitError, check_options
from kit.files import PathLike
from kit.serving.anatomy import Segmenter
from kit.serving.bundle import open_bundle
from kit.serving.classifier import Classifier
from kit.serving.gate import allowance_of, gate_for, gate_when_unsure
from kit.serving.predictor import Predictor

# By name, so that a command imports only the one that it uses.
_PREDICTORS = {
    **dict.fromkeys(("vit8", "vit14", "chexnet", "ensemble", "custom"), "classifier:Classifier"),
    "report": "report:Reporter",
    "fusion": "fusion:Fusion",
    "quality": "quality:QualityChecker",
    "anatomy": "anatomy:Segmenter",
}


def open_predictor(model: PathLike, **options: Any) -> Predictor:
    """`options` are those of its class that the user has set.

    The shipped models, and any that were trained on frontal chest films, refuse other pictures.
    """
    manifest = open_bundle(model).manifest
    if manifest.system not in _PREDICTORS:
        raise KitError(f"{model} is a {manifest.system} model, which this kit lacks; upgrade it")
    kind = resolve_name(f"kit.serving.{_PREDICTORS[manifest.system]}")
    check_options(manifest.system, kind, options)
    predictor: Predictor = kind(model, **options)
    encoder = predictor.encoder
    allowance = allowance_of(manifest, encoder.manifest)
    if allowance is not None and isinstance(encoder, Classifier):
        predictor.gate = gate_for(encoder, allowance)
    elif allowance is not None and isinstance(encoder, Segmenter):
        predictor.gate = gate_when_unsure(encoder, allowance)
    return predictor
