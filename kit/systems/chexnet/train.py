"""chexnet trains as any classifier of findings does."""

from kit.systems.chexnet.model import stack_layers
from kit.systems.chexnet.presets import PRESETS
from kit.training.classifier import ClassifierRun
from kit.training.settings import FindingSettings


class ChexnetRun(ClassifierRun[FindingSettings]):
    name, settings_type, presets = "chexnet", FindingSettings, PRESETS
    stack_layers = staticmethod(stack_layers)
    scores_abnormality = True


SYSTEM = ChexnetRun
