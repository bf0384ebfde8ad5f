"""Runs each notebook's cells in this process, with `tiny` cut to one epoch.

The cells tagged `ablation` train a run for each variant, so they run only with ALL_CELLS=1.
"""

import ast
import json
import logging
import os
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from kit.notebook import Shown
from kit.systems import find_system
from tests.conftest import ROOT

# Each notebook's system, and how many figures and pages it shows.
NOTEBOOKS = {
    "quick_start": ("chexnet", 3),
    "own_data": ("chexnet", 3),
    "vit8": ("vit8", 3),
    "vit14": ("vit14", 3),
    "report": ("report", 3),
    "fusion": ("fusion", 5),
    "quality": ("quality", 3),
}
each_notebook = pytest.mark.parametrize("name", NOTEBOOKS)


def code_cells(name):
    cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"]
    return [
        SimpleNamespace(source="".join(cell["source"]), tags=cell["metadata"].get("tags", []))
        for cell in cells
        if cell["cell_type"] == "code"
    ]


def run_cell(source, names):
    """Returns what a kernel would display: the value of a last expression."""
    tree = ast.parse(source)
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "cell", "exec"), names)
    return last and eval(compile(ast.Expression(last), "cell", "eval"), names)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """Shared, so that the two notebooks that ask for the same run train it once."""
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(autouse=True)
def in_work_folder(work, monkeypatch):
    monkeypatch.chdir(work)
    monkeypatch.setattr(logging.root, "handlers", [])
    level = logging.getLogger("kit").level
    yield
    logging.getLogger("kit").setLevel(level)


@each_notebook
def test_it_runs_on_phantoms_and_shows_its_figures(name, monkeypatch):
    system, figures = NOTEBOOKS[name]
    tiny = find_system(system).presets["tiny"]
    for setting in [key for key in ("epochs", *tiny) if key.endswith("epochs")]:
        monkeypatch.setitem(tiny, setting, 1)
    monkeypatch.setitem(tiny, "max_train_films", 32)
    monkeypatch.setitem(tiny, "phantoms", 60)
    cells = [c for c in code_cells(name) if "ablation" not in c.tags or os.getenv("ALL_CELLS")]
    names = {}
    shown = [run_cell(cell.source, names) for cell in cells]
    assert names["run"].metrics["system"] == system and names["run"].metrics["data"]["synthetic"]
    drawn = [one._repr_html_() for one in shown if isinstance(one, Shown)]
    assert len(drawn) == figures and min(map(len, drawn)) > 1000


@each_notebook
def test_one_switch_gives_public_data_and_the_paper_preset(name, monkeypatch):
    kagglehub = SimpleNamespace(dataset_download=lambda handle: f"downloads/{handle}")
    monkeypatch.setitem(sys.modules, "kagglehub", kagglehub)
    names = {}
    for cell in code_cells(name):
        run_cell(cell.source.replace("REAL_DATA = False", "REAL_DATA = True"), names)
        if "data" in cell.tags:
            break
    assert names["preset"] == "paper" and "downloads/" in str(names["data"])
    find_system(NOTEBOOKS[name][0]).configure("paper", names["settings"])


def test_on_colab_it_keeps_tensorflow_and_works_on_drive(monkeypatch, tmp_path):
    (source,) = {code_cells(name)[0].source for name in NOTEBOOKS}
    calls = []
    colab = SimpleNamespace(drive=SimpleNamespace(mount=calls.append))
    monkeypatch.setitem(sys.modules, "google.colab", colab)
    monkeypatch.setattr(subprocess, "run", lambda line, check: calls.append(line))
    run_cell(source.replace("/content/drive", str(tmp_path)), {})
    assert calls[0] == str(tmp_path) and f"tensorflow=={version('tensorflow')}" in calls[1]
    assert os.getcwd().startswith(str(tmp_path / "MyDrive"))


def test_they_hold_no_logic_and_no_output():
    assert {path.stem for path in ROOT.glob("notebooks/*.ipynb")} == set(NOTEBOOKS)
    for name in NOTEBOOKS:
        cells = json.loads((ROOT / f"notebooks/{name}.ipynb").read_bytes())["cells"]
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
        nodes = (node for cell in code_cells(name) for node in ast.walk(ast.parse(cell.source)))
        assert not any(isinstance(n, ast.FunctionDef | ast.ClassDef | ast.For) for n in nodes)
