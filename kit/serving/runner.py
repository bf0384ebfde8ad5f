"""Runs a LiteRT graph, from any number of threads."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from kit.serving.gpu import GpuGraph

INPUT = "input"

_on_gpu = ContextVar("on_gpu", default=False)


@contextmanager
def using_gpu(wanted: bool = True) -> Iterator[None]:
    """Runners made inside look at single inputs on the GPU. Batches stay on the CPU."""
    token = _on_gpu.set(wanted)
    try:
        yield
    finally:
        _on_gpu.reset(token)


class Runner:
    """One single-threaded interpreter a thread: films in parallel beat one film split up."""

    def __init__(self, graph: bytes) -> None:
        self._graph = graph
        self._local = threading.local()
        self._gpu = GpuGraph(graph, self.batch) if _on_gpu.get() else None

    def __call__(self, one: np.ndarray) -> dict[str, np.ndarray]:
        """The named outputs for one input, without a batch axis."""
        outputs = (self._gpu or self.batch)({INPUT: one[None]})
        return {name: value[0] for name, value in outputs.items()}

    def batch(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        if not hasattr(self._local, "run"):
            interpreter = Interpreter(model_content=self._graph, num_threads=1)
            self._local.run = interpreter.get_signature_runner()
        return self._local.run(**inputs)
