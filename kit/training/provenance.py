"""What a bundle says of the data and the libraries that made it."""

import math
import platform
from importlib.metadata import version

import keras

import kit
from kit.datasets.credits import credit
from kit.datasets.studies import SPLITS, Studies
from kit.serving.manifest import Calibration, Source
from kit.training.settings import Settings


def describe_ages(training: Studies) -> dict[str, list[int]]:
    """The whole years that 99% of the films lie between, if most have an age."""
    ages = training.table["age"]
    if ages.notna().mean() < 0.5:
        return {}
    return {"ages": [math.floor(ages.quantile(0.005)), math.ceil(ages.quantile(0.995))]}


def describe_calibration(val: Studies, settings: Settings) -> Calibration:
    targets = settings.model_dump(include={"specificity", "sensitivity"})
    return Calibration(sources=val.sources, films=len(val), **targets)


def describe_sources(studies: Studies) -> list[Source]:
    return [_describe_source(studies, name) for name in studies.sources]


def _describe_source(studies: Studies, name: str) -> Source:
    source = studies.select(studies.table["source"] == name)
    positives = (source.in_split("train", "val").truth == 1).sum()
    return Source(
        name=name,
        terms=credit(name),
        films={split: len(source.in_split(split)) for split in SPLITS},
        positives={str(label): int(count) for label, count in positives.items() if count},
    )


def versions() -> dict[str, str]:
    libraries = ("keras", keras.backend.backend(), "ai-edge-litert", "numpy")
    own = {"cxr-kit": kit.__version__, "python": platform.python_version()}
    return own | {name: version(name) for name in libraries}
