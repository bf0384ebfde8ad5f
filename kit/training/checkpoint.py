"""Variables and a little progress in one safetensors file, replaced atomically."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy

from kit.errors import KitError
from kit.files import replacing
from kit.training.run_folder import MAKE_ROOM


def save(path: Path, variables: Sequence[keras.Variable], progress: dict[str, Any]) -> None:
    tensors = {str(at): np.asarray(variable.numpy()) for at, variable in enumerate(variables)}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, {"progress": json.dumps(progress)})
        except safetensors.SafetensorError as error:  # Its name for a full disk.
            raise KitError(f"cannot write {path}: {error}. {MAKE_ROOM}") from error


def restore_mean(paths: Sequence[Path], variables: Sequence[keras.Variable]) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
        for position, variable in enumerate(variables):
            variable.assign(np.mean([file.get_tensor(str(position)) for file in files], axis=0))


def restore(path: Path, variables: Sequence[keras.Variable]) -> dict[str, Any]:
    with safetensors.safe_open(path, "numpy") as file:
        for position, variable in enumerate(variables):
            variable.assign(file.get_tensor(str(position)).reshape(variable.shape))
        return json.loads(file.metadata()["progress"])
