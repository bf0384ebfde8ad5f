"""A system: its settings, its presets, how it is trained, and its plain Keras model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import keras

from kit.errors import KitError
from kit.serving.bundle import Bundle
from kit.training.settings import RunSettings

if TYPE_CHECKING:
    from kit.training.run import Run

SystemSettings = TypeVar("SystemSettings", bound=RunSettings)


@dataclass(frozen=True)
class System(Generic[SystemSettings]):
    name: str
    settings: type[SystemSettings]
    presets: Mapping[str, Mapping[str, Any]]
    run: "type[Run[Any]]"
    build_model: Callable[[SystemSettings], keras.Model]  # Before training.
    load_model: Callable[[SystemSettings, Bundle], keras.Model]

    def configure(self, preset: str, changes: Mapping[str, Any] | None = None) -> SystemSettings:
        if preset not in self.presets:
            known = ", ".join(self.presets)
            raise KitError(f"{self.name} has no preset {preset!r}; choose from {known}")
        return self.settings.checked({**self.presets[preset], **(changes or {})})
