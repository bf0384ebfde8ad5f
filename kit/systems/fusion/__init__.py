"""Image and report together: two single classifiers, and three fusions of one architecture."""

from kit.systems.fusion.networks import build_model, load_model
from kit.systems.fusion.run import FusionRun
from kit.systems.fusion.settings import PRESETS, FusionSettings
from kit.training.system import System

SYSTEM = System("fusion", FusionSettings, PRESETS, FusionRun, build_model, load_model)
