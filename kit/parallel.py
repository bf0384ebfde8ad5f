"""Ordered work on several threads, and progress bars."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")
Items = TypeVar("Items", bound=Any)  # A list or an array.


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def ordered_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, on every core. It works only a little ahead, so memory stays flat."""
    workers = core_count()
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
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
