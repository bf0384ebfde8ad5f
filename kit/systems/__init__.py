"""The registry. Each name is a module of this package that defines `SYSTEM`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kit.errors import KitError

if TYPE_CHECKING:
    from kit.training.stage import System

NAMES = ("vit8", "chexnet", "vit14")


def find_system(name: str) -> "System[Any]":
    if name not in NAMES:
        raise KitError(f"no system is named {name!r}; choose from {', '.join(NAMES)}")
    return import_module(f"kit.systems.{name}").SYSTEM
