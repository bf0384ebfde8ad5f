"""Synthetic reports to go with the phantoms. They show that training works, nothing more."""

import numpy as np
import pandas as pd

from kit.datasets.credits import SYNTHETIC_SOURCE
from kit.datasets.openi import Report
from kit.datasets.reports import tabulate
from kit.labels import FINDINGS

_COUNT = 400
_NAMES = {"effusion": "pleural effusion", "infiltration": "infiltrate", "hernia": "hiatal hernia"}
_STATED = ("There is evidence of {}.", "{} is present.", "{} is seen.", "Mild {} is noted.")
_DENIED = ("No {}.", "There is no {}.", "No evidence of {}.")
_OTHER = ("The bones are intact.", "The trachea is midline.", "The diaphragms are smooth.")


def phantom_reports() -> pd.DataFrame:
    """As `read_reports` gives them."""
    random, reports = np.random.default_rng(0), []
    for number in range(_COUNT):
        names = [_NAMES.get(f, f.replace("_", " ")) for f in random.permutation(FINDINGS)]
        stated = random.choice(3, p=(0.25, 0.55, 0.2))
        lines = [random.choice(_STATED).format(name) for name in names[:stated]]
        lines += [random.choice(_DENIED).format(name) for name in names[stated : stated + 2]]
        text = " ".join(line.capitalize() for line in (*lines, random.choice(_OTHER)))
        reports.append(Report(f"{number:04}", text, source=SYNTHETIC_SOURCE))
    return tabulate(reports)
