"""Opens and writes bundles. They hold JSON and tensors only, so opening one runs no code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kit.errors import KitError
from kit.files import PathLike, recover, replacing, sha256
from kit.serving.manifest import FORMAT_VERSION, Manifest
from kit.serving.runner import Runner

MANIFEST_FILE, WEIGHTS_FILE, CARD_FILE = "bundle.json", "weights.safetensors", "card.md"
IN_RUN_FOLDER = "bundle"
ENCODER_FOLDER = "encoder"  # Inside a bundle: a copy of the one that it stands on.
MAIN_GRAPH, PATIENT_GRAPH = "classifier", "patient"

# A wheel has the shipped models inside the package; a checkout has them beside it.
_IN_WHEEL, _IN_CHECKOUT = (folder / "saved_models" for folder in Path(__file__).parents[1:3])
_SHIPPED = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT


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
    return sorted(path.parent.name for path in _SHIPPED.glob(f"*/{MANIFEST_FILE}"))


def find_bundle_folder(model: PathLike) -> Path | None:
    """The bundle that a shipped model's name, a bundle's path or a run folder's path means."""
    if isinstance(model, str) and model in shipped_models():
        return _SHIPPED / model
    folders = (Path(model), Path(model) / IN_RUN_FOLDER)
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
    """Write the whole bundle under a temporary name, then rename it."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with replacing(folder) as partial:
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        manifest = describe(partial, manifest.model_copy(update={"checksums": checksums})).manifest
    return Bundle(folder, manifest)


def describe(folder: Path, manifest: Manifest) -> Bundle:
    """Write the manifest, and the card that is made from it."""
    from kit.serving.card import model_card  # Prediction need not import the template engine.

    texts = {CARD_FILE: model_card(manifest), MANIFEST_FILE: manifest.model_dump_json(indent=1)}
    for name, text in texts.items():
        with replacing(folder / name) as partial:
            partial.write_text(text, encoding="utf-8")
    return Bundle(folder, manifest)
