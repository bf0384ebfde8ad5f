"""Images to text: a decoder on what one pass of chexnet gives."""

from kit.systems.report.networks import build_model, load_model
from kit.systems.report.run import ReportRun
from kit.systems.report.settings import PRESETS, ReportSettings
from kit.training.system import System

SYSTEM = System("report", ReportSettings, PRESETS, ReportRun, build_model, load_model)
