"""Runs decoders in worker processes, so that one that crashes or hangs costs only its file."""

import atexit
import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from kit.errors import KitError, RefusedImage
from kit.parallel import core_count

MAX_SECONDS = 30.0
MAX_MEMORY_BYTES = 2**31

Result = TypeVar("Result")

_COMMAND = (sys.executable, "-P", "-m", "kit.imaging.isolation")
_ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # glibc then keeps a film's buffers for the next one, which halves the time of plain DICOM.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**26),
}


class _Died(Exception):
    pass


class _Worker:
    def __init__(self) -> None:
        self.calls = 0
        self.process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Decoders quote header values.
            env=os.environ | _ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the parent, and is no fault of the file.
        )
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self.process.stdout, self.process.stdin)):
                with suppress(OSError):  # A film goes through in a sixteenth of the turns.
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)

    def call(self, function: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        calls, answers = self.process.stdin, self.process.stdout
        assert calls and answers
        if not self.calls:
            try:
                pickle.load(answers)
            except EOFError:
                command = " ".join(_COMMAND)
                raise KitError(f"the image decoder does not start; `{command}` says why") from None
        self.calls += 1
        deadline = time.monotonic() + MAX_SECONDS
        try:
            pickle.dump((function, arguments, MAX_SECONDS), calls, pickle.HIGHEST_PROTOCOL)
            calls.flush()
            return pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            if time.monotonic() >= deadline:
                raise RefusedImage(f"not decoded within the limit of {MAX_SECONDS:g} s") from None
            raise _Died from None

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # Closes the pipes, and waits.
            pass


class _Pool:
    """A worker for each caller at one time, up to the number of cores."""

    def __init__(self) -> None:
        self.idle: list[_Worker] = []
        self.places = threading.Semaphore(max(2, core_count()))

    def take(self) -> _Worker:
        try:
            return self.idle.pop()
        except IndexError:
            return _Worker()


_pools: dict[int, _Pool] = {}  # By process, since a fork must not talk to its parent's workers.


def isolated(function: Callable[..., Result], *arguments: object) -> Result:
    """Call a module-level function in a worker. A crash or a hang raises `RefusedImage`."""
    pool = _pool()
    with pool.places:
        worker = pool.take()
        while True:
            try:
                answer = worker.call(function, arguments)
                break
            except BaseException as error:
                worker.stop()
                if not isinstance(error, _Died):
                    raise
                if worker.calls == 1:
                    raise RefusedImage("damaged: it crashes the decoder") from None
                worker = _Worker()  # An earlier file may have harmed the one that died.
        pool.idle.append(worker)
    if isinstance(answer, Exception):
        raise answer
    return answer


def start_worker() -> None:
    """Return at once, and let a worker start while the caller does something else."""
    if not _pool().idle:
        _pool().idle.append(_Worker())


@atexit.register
def stop_workers() -> None:
    idle = _pool().idle
    while idle:
        idle.pop().stop()


def _pool() -> _Pool:
    return _pools.get(os.getpid()) or _pools.setdefault(os.getpid(), _Pool())


def _serve() -> None:
    """The worker: it answers calls until its parent closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a codec prints must not pass for an answer.
    with suppress(ImportError, ValueError):  # Not on Windows, nor under a lower cap.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold the header.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # pydicom imports it, if it can, only to download test files.
    sys.modules["requests"] = None  # type: ignore[assignment]
    import kit.imaging.dicom  # noqa: F401

    answer: object = "ready"
    while True:
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        faulthandler.cancel_dump_traceback_later()
        function, arguments, seconds = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(seconds, exit=True)  # Also if a codec holds the GIL.
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error


if __name__ == "__main__":
    _serve()
