"""The models that one visitor reads with: the shipped ones, and their own in place or beside."""

from collections.abc import Mapping
from pathlib import Path

import streamlit as st

from kit.datasets.inputs import Input
from kit.errors import KitError
from kit.files import sha256
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.serving.bundle import (
    MANIFEST_FILE,
    find_bundle_folder,
    open_bundle,
    shipped,
    shipped_models,
)
from kit.serving.gate import allowance_of
from kit.serving.manifest import ENSEMBLE
from kit.serving.study_reader import USUAL, StudyReader, model_name, sort_models
from parts import loaded

# What each shipped model is for, in the order in which they are listed.
PURPOSES = {
    "ensemble": "Findings",
    "report": "Draft",
    "fusion": "Film and report",
    "quality": "Technical quality",
    "anatomy": "Outlines",
    "vit14": "With patient data",
    "vit8": "Classes",
    "chexnet": "Findings, one network",
    "screen": "Findings, fast",
}
_IN_TABS = ("vit14", "vit8")


def folders() -> dict[str, str]:
    """By the name of the shipped model that each stands in for, or else by a name of its own."""
    return st.session_state.setdefault("own_models", {})


def in_use() -> dict[str, str]:
    """As `folders`, and a report model brings the classifier that it was trained on."""
    own = folders()
    return {ENSEMBLE: own["report"]} | own if "report" in own else own


def purpose(name: str) -> str:
    return f"“{PURPOSES[name]}”" if name in PURPOSES else f"the tab “{name}”"


def whose(name: str) -> str:
    folder = in_use().get(name)
    return f"your own model, from {folder}" if folder else f"the shipped model {purpose(name)}"


def add(path: Path) -> str:
    """Returns its name in `folders`. It must be whole, and work beside the others."""
    if not find_bundle_folder(path):
        raise KitError(f"{path} holds no trained model: it has no {MANIFEST_FILE}")
    bundle, own = open_bundle(path), folders()
    for file in bundle.manifest.checksums:
        bundle.verified(file)
    replacing, _ = sort_models([path])
    if replacing or bundle.manifest.system in _IN_TABS:
        name = next(iter(replacing), bundle.manifest.system)
    else:
        name = next((name for name, folder in own.items() if folder == str(path)), "")
        name = name or model_name(bundle, [*own, *shipped_models()])
    try:
        _read_the_sample(name, own | {name: str(path)})
    except KitError:
        raise
    except Exception as error:  # A runtime raises nearly anything on a file that it cannot use.
        raise KitError(f"the model in {path} is damaged: it cannot read the sample film") from error
    own[name] = str(path)
    return name


def remove(name: str) -> None:
    folders().pop(name, None)


def model(name: str, own: Mapping[str, str]) -> loaded.Model:
    path = own.get(name, shipped(name))
    return loaded.Model(path, sha256(open_bundle(path).folder / MANIFEST_FILE))


def in_tabs() -> list[str]:
    return [*_IN_TABS, *(name for name in folders() if name not in PURPOSES)]


def reader(own: Mapping[str, str]) -> StudyReader:
    """The additional models load only when their tabs open, but widen the gate at once."""
    manifests = (open_bundle(path).manifest for name, path in own.items() if name not in USUAL)
    allowance = max((allowance_of(manifest) or 0 for manifest in manifests), default=0)
    return loaded.reader(tuple(model(name, own) for name in USUAL if name in own), allowance)


def _read_the_sample(name: str, own: Mapping[str, str]) -> None:
    if name in USUAL:
        report = "No effusion." if name == "fusion" else None
        reader(own).read([Input(str(sample_film()), report=report)])
    else:
        loaded.classifier(model(name, own)).read(read_film(sample_film()))
