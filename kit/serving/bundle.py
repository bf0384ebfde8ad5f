"""Opens, runs and writes bundles. They hold JSON and tensors only, so opening one runs no code."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from kit import quiet
from kit.datasets.credits import credit
from kit.errors import KitError
from kit.files import LONGEST_NAME, SHIPPED, PathLike, recover, replacing, sha256
from kit.parallel import core_count
from kit.serving.manifest import FORMAT_VERSION, Manifest

INPUT = "input"
MANIFEST_FILE, WEIGHTS_FILE, CARD_FILE = "bundle.json", "weights.safetensors", "card.md"
IN_RUN_FOLDER = "bundle"
ENCODER_FOLDER = "encoder"  # Inside a bundle: a copy of the one that it stands on.
MAIN_GRAPH, PATIENT_GRAPH = "classifier", "patient"
SHIPPED_PREFIX = "shipped:"  # `shipped:chexnet` is that model, whatever the working folder holds.


class Runner:
    """Single-threaded interpreters, up to one a core: films in parallel beat one film split up.

    Threads share them, since each takes time to start and has its own copy of the weights.
    """

    def __init__(self, graph: bytes) -> None:
        self._graph = graph
        self._idle: list[SignatureRunner] = []
        self._places = threading.Semaphore(core_count())

    def __call__(self, one: np.ndarray) -> dict[str, np.ndarray]:
        """The named outputs for one input, without a batch axis."""
        outputs = self.batch({INPUT: one[None]})
        return {name: value[0] for name, value in outputs.items()}

    def batch(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._places:
            try:
                run = self._idle.pop()
            except IndexError:
                run = Interpreter(model_content=self._graph, num_threads=1).get_signature_runner()
            with quiet.starting("LiteRT"):
                outputs: dict[str, np.ndarray] = run(**inputs)
            self._idle.append(run)
        return outputs


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    def verified(self, name: str) -> Path:
        """The path of one of its files, once that is known to be as it was written."""
        path = self.folder / name
        inside = name.removeprefix(f"{ENCODER_FOLDER}/") == path.name
        if not (inside and path.is_file() and sha256(path) == self.manifest.checksums.get(name)):
            raise KitError(f"the bundle {self.folder} is damaged: {name} is missing or changed")
        return path

    def files(self) -> dict[str, bytes]:
        return {name: self.verified(name).read_bytes() for name in self.manifest.checksums}

    def graph(self, name: str) -> Runner:
        return Runner(self.verified(self.manifest.graphs[name].file).read_bytes())

    def as_encoder(self) -> dict[str, bytes]:
        """The files by which another bundle keeps a copy of what this one serves."""
        served = {name: content for name, content in self.files().items() if name != WEIGHTS_FILE}
        checksums = {name: self.manifest.checksums[name] for name in served}
        manifest = self.manifest.model_copy(update={"checksums": checksums})
        served[MANIFEST_FILE] = manifest.model_dump_json().encode()
        return {f"{ENCODER_FOLDER}/{name}": content for name, content in served.items()}


def shipped_models() -> list[str]:
    return sorted(path.parent.name for path in SHIPPED.glob(f"*/{MANIFEST_FILE}"))


def shipped(name: str) -> str:
    return SHIPPED_PREFIX + name


def find_bundle_folder(model: PathLike) -> Path | None:
    """The bundle that a shipped model's name, a bundle's path or a run folder's path means."""
    name = model.removeprefix(SHIPPED_PREFIX) if isinstance(model, str) else ""
    if name not in shipped_models():
        return _bundle_at(Path(model))
    local = _bundle_at(Path(name)) if name == model else None
    if local and not local.samefile(SHIPPED / name):
        raise KitError(
            f"{name} is both a shipped model and a model in the working folder; write "
            f"./{name} for that one, or {shipped(name)}"
        )
    return SHIPPED / name


def _bundle_at(path: Path) -> Path | None:
    folders = (path, path / IN_RUN_FOLDER)
    if not os.path.isdir(path.parent) or len(os.fsencode(path.name)) > LONGEST_NAME:
        return None
    for folder in folders:
        recover(folder.resolve())
    return next((folder for folder in folders if (folder / MANIFEST_FILE).is_file()), None)


def open_bundle(model: PathLike) -> Bundle:
    folder = find_bundle_folder(model)
    if folder is None:
        raise KitError(
            f"{model} is not a bundle, a finished run or a shipped model "
            f"({', '.join(shipped_models())})"
        )
    try:
        content = json.loads((folder / MANIFEST_FILE).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise KitError(
                f"the bundle {folder} has format {content['format_version']}, and this kit reads "
                f"up to {FORMAT_VERSION}; upgrade the kit"
            )
        return Bundle(folder, Manifest(**content))
    except (ValueError, KeyError, TypeError) as error:
        raise KitError(f"the bundle {folder} is damaged: cannot read {MANIFEST_FILE}") from error


def write_bundle(folder: Path, manifest: Manifest, files: Mapping[str, bytes]) -> Bundle:
    """Write the whole bundle under a temporary name, then rename it.

    If the user keeps other files in `folder`, they stay, and the bundle's are replaced one by one.
    """
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = manifest.model_copy(update={"checksums": checksums})
    own = _own_files(folder)
    there = {p.relative_to(folder).as_posix() for p in folder.rglob("*") if not _is_plain_folder(p)}
    theirs = there - own
    if taken := theirs & {*files, CARD_FILE, MANIFEST_FILE}:
        raise KitError(f"{folder / min(taken)} is no part of a bundle, and would be replaced")
    with nullcontext(folder) if theirs else replacing(folder) as place:
        for name, content in files.items():
            with replacing(place / name) as partial:
                partial.write_bytes(content)
        describe(place, manifest)
        for name in (own & there) - {*files, CARD_FILE, MANIFEST_FILE}:
            (place / name).unlink(missing_ok=True)
    with suppress(OSError):  # An empty one would pass for a copy of the encoder.
        (folder / ENCODER_FOLDER).rmdir()
    return Bundle(folder, manifest)


def _own_files(folder: Path) -> set[str]:
    recover(folder.resolve())
    try:
        listed = json.loads((folder / MANIFEST_FILE).read_bytes())["checksums"]
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    return {*listed, CARD_FILE, MANIFEST_FILE}


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def describe(folder: Path, manifest: Manifest) -> Bundle:
    """Write the manifest, and the card that is made from it."""
    texts = {CARD_FILE: model_card(manifest), MANIFEST_FILE: manifest.model_dump_json(indent=1)}
    for name, text in texts.items():
        with replacing(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")
    return Bundle(folder, manifest)


def model_card(manifest: Manifest) -> str:
    from kit.rendering import render  # Prediction need not import the template engine.

    return render(f"card_{manifest.system}.md", "card.md", manifest=manifest, credit=credit)
