"""Thirteen technical faults, from the contrast of a film's patches with each fault's triplet."""

from kit.systems.quality.run import QualityRun
from kit.systems.quality.settings import PRESETS, QualitySettings

SYSTEM = QualityRun.as_system("quality", QualitySettings, PRESETS)
