"""Ordered work on several threads, and progress bars."""

import ctypes
import math
import os
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
Items = TypeVar("Items", bound=Any)  # A list or an array.

FILMS_AHEAD = 8  # A compressed film can take as long as that many others.

_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])  # v2 and v1.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.


def core_count() -> int:
    """The cores that this process may run on, and that its container's quota pays for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # joblib's `cpu_count` reads the same files, but importing it would delay every command.
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or a quota of "max".
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return min(cores or 1, math.ceil(quota / period))
    return cores or 1


def tune_process() -> None:
    """For reading a film on each core. It holds for the whole process, so only commands call it."""
    import cv2

    cv2.setNumThreads(1)  # Its own threads would find every core taken.
    # glibc gives a film's buffers back to the system, and faulting in the next is slow.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int = 2
) -> Iterator[Result]:
    """Like `map`, on every core. Each works only so many items `ahead`, so memory stays flat."""
    workers = core_count() + 1  # A core would idle while a thread waits for a file or a decoder.
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_chunks(items: Items, size: int) -> list[Items]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def progress(
    items: Iterable[Item], label: str, total: int, done: int = 0, unit: str = "film"
) -> Iterable[Item]:
    """Show the time remaining on standard error: often in a terminal, seldom in a log."""
    interval = 0.2 if os.isatty(2) else 15
    return tqdm(
        items, label, total, initial=done, unit=unit, delay=1, mininterval=interval, smoothing=0.05
    )
