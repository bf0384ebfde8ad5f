"""Runs a LiteRT graph of fixed shapes with LiteRT's WebGPU accelerator."""

import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kit.errors import KitError

Arrays = Mapping[str, np.ndarray]

_SIGNATURE = "serving_default"
# Of an output's mean size. The CPU rounds activations to int8, which alone makes about 0.05.
_TOLERANCE = 0.15


class GpuGraph:
    """Threads take turns. A driver can be wrong in silence, so the CPU checks the first call."""

    def __init__(self, graph: bytes, on_cpu: Callable[[Arrays], Arrays]) -> None:
        self._graph, self._on_cpu = graph, on_cpu
        self._run: Callable[[Arrays], Arrays] | None = None
        self._turn = threading.Lock()

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._turn:
            if self._run is None:
                run = _Compiled(self._graph)
                _require_agreement(run(inputs), self._on_cpu(inputs))
                self._run = run
            return self._run(inputs)


class _Compiled:
    def __init__(self, graph: bytes) -> None:
        from ai_edge_litert import compiled_model as litert  # Other runs start sooner without it.

        # The CPU takes the operations that the accelerator lacks.
        both = litert.HardwareAccelerator.GPU | litert.HardwareAccelerator.CPU
        options = litert.Options(both, gpu_options=litert.GpuOptions(enforce_f32=True))
        try:
            self._model = model = litert.CompiledModel.from_buffer(graph, options=options)
        except RuntimeError as error:
            raise KitError(
                "LiteRT found no GPU that can run this model (on Linux it needs a Vulkan driver); "
                "leave out --gpu"
            ) from error
        names = model.get_signature_list()[_SIGNATURE]
        self._details = model.get_output_tensor_details(_SIGNATURE)
        self._inputs = {
            n: model.create_input_buffer_by_name(_SIGNATURE, n) for n in names["inputs"]
        }
        self._outputs = {
            n: model.create_output_buffer_by_name(_SIGNATURE, n) for n in self._details
        }

    def __call__(self, inputs: Arrays) -> Arrays:
        for name, buffer in self._inputs.items():
            buffer.write(np.ascontiguousarray(inputs[name]))
        self._model.run_by_name(_SIGNATURE, self._inputs, self._outputs)
        return {name: _read(buffer, self._details[name]) for name, buffer in self._outputs.items()}


def _read(buffer: Any, details: Mapping[str, Any]) -> np.ndarray:
    shape = details["shape"]
    return buffer.read(math.prod(shape), np.dtype(details["dtype"]).type).reshape(shape)


def _require_agreement(on_gpu: Arrays, on_cpu: Arrays) -> None:
    for name, expected in on_cpu.items():
        if name == "selected":  # A choice between regions, which a last digit can change.
            continue
        if not np.abs(on_gpu[name] - expected).mean() <= _TOLERANCE * np.abs(expected).mean():
            raise KitError(
                f"this GPU's {name} differ from the CPU's for this model; leave out --gpu"
            )
