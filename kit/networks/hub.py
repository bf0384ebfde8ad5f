"""Pretrained checkpoints: folders with `config.json` and `model.safetensors`."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.numpy

from kit.errors import KitError

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"


def fetch(source: str) -> Path:
    """The folder `source`, or the download of the Hugging Face model with that id."""
    if Path(source).is_dir():
        for name in (CONFIG_FILE, WEIGHTS_FILE):
            if not (Path(source) / name).is_file():
                raise KitError(f"the weights folder {source} has no {name}")
        return Path(source)
    if source.count("/") != 1 or Path(source).parent.is_dir():  # A mistyped path stays here.
        raise KitError(f"weights={source} is no bundle, checkpoint folder or Hugging Face id")
    try:
        files = [_hub_file(source, name) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    except Exception as error:  # The hub client raises its transport's errors as well as its own.
        raise KitError(
            f"cannot download the pretrained weights {source} ({type(error).__name__}). Put their "
            f"{CONFIG_FILE} and {WEIGHTS_FILE} in a folder and pass --set weights=FOLDER"
        ) from error
    return files[-1].parent


def read_config(folder: Path) -> dict[str, Any]:
    return json.loads((folder / CONFIG_FILE).read_bytes())


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(folder / WEIGHTS_FILE)


def _hub_file(hub_id: str, name: str) -> Path:
    # A file that is already here is used without asking the hub whether it has changed.
    cached = huggingface_hub.try_to_load_from_cache(hub_id, name)
    if isinstance(cached, str):
        return Path(cached)
    return Path(huggingface_hub.hf_hub_download(hub_id, name))
