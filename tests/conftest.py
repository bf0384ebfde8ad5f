import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from kit.datasets.phantoms import draw_phantom

ROOT = Path(__file__).parents[1]
REAL_DATA = ROOT.parent / "shared" / "data"

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA.is_dir():
        pytest.skip("the real films are not here")
    return REAL_DATA


def command(name, *arguments, cwd=None, env=None):
    """Run `python -m kit.NAME` as a user would."""
    line = [sys.executable, "-m", f"kit.{name}", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.run(line, capture_output=True, text=True, cwd=cwd, env=environment)


def phantom(seed=0, findings=()):
    return draw_phantom(findings, np.random.default_rng(seed))[0]


def save_film(path, seed=0, findings=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(phantom(seed, findings)).save(path)
    return path


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
