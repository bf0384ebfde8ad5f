"""Pretrained weights in a folder or on Hugging Face: `config.json` beside a file of tensors."""

import difflib
import json
import logging
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from kit.errors import KitError
from kit.files import sha256
from kit.networks.checkpoint import Checkpoint, read_checkpoint

log = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE, TORCH_FILE = "config.json", "model.safetensors", "pytorch_model.bin"
_MAIN = "main"
# Every repository that a backbone or a preset names, and the commit that is downloaded.
REVISIONS = {
    "emilyalsentzer/Bio_ClinicalBERT": "d5892b39a4adaed74b92212a44081509db72f87b",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "openai/clip-vit-base-patch16": "57c216476eefef5ab752ec549e440a49ae4ae5f3",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "timm/densenet121.tv_in1k": "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
    "timm/inception_v3.tv_in1k": "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/seresnext101_32x4d.gluon_in1k": _MAIN,
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vgg19.tv_in1k": _MAIN,
}
_NAME = r"(?!.*(--|\.\.|\.git\b))\w([\w.-]{0,94}\w)?"  # The hub's own rule.
_HUB_ID = re.compile(rf"{_NAME}/{_NAME}(@\w[\w./-]{{0,95}})?", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".keras", ".h5", ".json")


def fetch(
    source: str, also: Sequence[str] = (), setting: str = "weights", checksum: str = ""
) -> Path:
    """The folder `source`, or the download of the Hugging Face model `ID` or `ID@REVISION`.

    `also` names further files that are needed; `setting` is the one that gave `source`. With a
    `checksum`, the weights must be the very ones that a model was trained from.
    """
    names = (CONFIG_FILE, *also)
    if os.path.isdir(source):
        folder = Path(source)
        for path in (*(folder / name for name in names), _weights_file(folder)):
            if not path.is_file():
                name = path.name if path.name in names else f"{WEIGHTS_FILE} or {TORCH_FILE}"
                raise KitError(f"the {setting} folder {source} has no {name}")
    else:
        # A model's record of its weights is no typed path.
        _refuse_path(source, setting, typed=not checksum)
        folder = _snapshot(source, names, setting)
    if checksum and weights_checksum(folder) != checksum:
        if "@" in source or REVISIONS.get(source, _MAIN) == _MAIN:
            raise KitError(f"{source} has changed since the model was trained from it")
        return fetch(f"{source}@{_MAIN}", also, setting, checksum)
    return folder


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / CONFIG_FILE).read_bytes())}
    except (OSError, TypeError, ValueError) as error:
        raise KitError(f"cannot read {folder / CONFIG_FILE}: {error}") from error


def read_tensors(folder: Path) -> Checkpoint:
    return read_checkpoint(_weights_file(folder))


def weights_checksum(folder: Path) -> str:
    """The SHA-256 of the file that `read_tensors` reads."""
    return sha256(_weights_file(folder))


def _weights_file(folder: Path) -> Path:
    return folder / (WEIGHTS_FILE if (folder / WEIGHTS_FILE).is_file() else TORCH_FILE)


def _refuse_path(source: str, setting: str, typed: bool) -> None:
    """A mistyped path may hold a private name, so what could be one is not sent to the hub."""
    problem = f"{setting}={source} is no bundle, checkpoint folder or Hugging Face id"
    hub_id, _, revision = source.partition("@")
    if not _HUB_ID.fullmatch(source) or source.lower().endswith(_FILE_ENDINGS):
        raise KitError(problem)
    if not typed or hub_id in REVISIONS or re.fullmatch(f"{_MAIN}|[0-9a-f]{{40}}", revision):
        return
    owner, name = source.split("/", 1)
    alike = difflib.get_close_matches(owner, os.listdir())
    near = Path(owner).is_dir() or any(Path(folder, name).exists() for folder in alike)
    if near and not _cached(hub_id, revision or _MAIN, [CONFIG_FILE]):
        raise KitError(
            f"{problem} that can be told from a mistyped path; for the Hugging Face model, "
            f"write {hub_id}@{_MAIN}"
        )


def _snapshot(source: str, names: Sequence[str], setting: str) -> Path:
    hub_id, _, asked = source.partition("@")
    revision = asked or REVISIONS.get(hub_id, _MAIN)
    try:
        return _cached(hub_id, revision, names) or _download(hub_id, revision, names)
    except Exception as error:  # The hub client raises its transport's errors as well as its own.
        if not asked and (earlier := _cached(hub_id, _MAIN, names)):
            log.warning(
                "Cannot download %s@%s; using the cached %s", hub_id, revision, earlier.name
            )
            return earlier
        raise KitError(
            f"cannot download the pretrained weights {source} ({type(error).__name__}). Put their "
            f"{', '.join(names)} and {WEIGHTS_FILE} or {TORCH_FILE} in a folder and pass "
            f"--set {setting}=FOLDER"
        ) from error


def _cached(hub_id: str, revision: str, names: Sequence[str]) -> Path | None:
    """Files that are already here are used without asking the hub whether they have changed."""

    def find(name: str) -> object:
        return huggingface_hub.try_to_load_from_cache(hub_id, name, revision=revision)

    # The pickle counts only where the hub has said that there is nothing else, so that every
    # machine records the checksum of the same file.
    only_pickled = find(WEIGHTS_FILE) is huggingface_hub._CACHED_NO_EXIST
    files = [find(name) for name in (*names, TORCH_FILE if only_pickled else WEIGHTS_FILE)]
    return Path(str(files[0])).parent if all(isinstance(file, str) for file in files) else None


def _download(hub_id: str, revision: str, names: Sequence[str]) -> Path:
    # The client reads the variable once, on import; its transfer library, hf_xet, reads it too.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    # One request that is not retried: a download keeps trying an absent network for a minute.
    url = huggingface_hub.hf_hub_url(hub_id, CONFIG_FILE, revision=revision)
    huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
    download = partial(huggingface_hub.hf_hub_download, hub_id, revision=revision)
    for name in names:
        download(name)
    try:
        return Path(download(WEIGHTS_FILE)).parent
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return Path(download(TORCH_FILE)).parent
