"""Each folder here is a system: `train.py` defines its `SYSTEM`, and `evaluate.py` its `EVALUATOR`.

A classifier needs no `evaluate.py`.
"""

import pkgutil
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kit import quiet
from kit.errors import KitError

if TYPE_CHECKING:
    from kit.scoring.results import Evaluator
    from kit.training.run import Run

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def find_system(name: str) -> "type[Run[Any]]":
    if name not in NAMES:
        raise KitError(f"no system is named {name!r}; choose from {', '.join(NAMES)}")
    quiet.import_keras()
    return import_module(f"{__name__}.{name}.train").SYSTEM


def find_evaluator(name: str) -> "Evaluator":
    """Imports no Keras."""
    if name == "ensemble":  # It is joined from others, not trained.
        return import_module("kit.scoring.ensemble").EVALUATOR
    own = f"{__name__}.{name}.evaluate"
    has_own = name in NAMES and find_spec(own)
    return import_module(own if has_own else "kit.scoring.evaluation").EVALUATOR
