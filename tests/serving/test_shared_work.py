"""No work on a film is done twice, and none for a film that the gate refuses."""

from collections import Counter

import numpy as np
import pytest
from PIL import Image

from kit.datasets.inputs import Input
from kit.imaging import preprocess
from kit.imaging.film import Film
from kit.imaging.preprocess import Preprocessing, prepare, to_square, trim
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.parallel import core_count
from kit.serving import bundle, registry
from kit.serving.bundle import Runner
from kit.serving.classifier import Classifier
from kit.serving.registry import open_predictor
from kit.serving.study_reader import StudyReader


@pytest.fixture
def graphs_run(monkeypatch):
    monkeypatch.setattr(registry, "allowance_of", lambda *_: 0.0)
    runs, batch = Counter(), Runner.batch
    monkeypatch.setattr(Runner, "batch", lambda one, x: runs.update([one]) or batch(one, x))
    return runs


@pytest.mark.parametrize("model", ["vit14", "quality", "ensemble", "fusion", "report"])
def test_a_refused_film_costs_one_pass_of_one_graph(model, graphs_run, tmp_path):
    Image.fromarray(read_film(sample_film()).pixels[::-1]).save(tmp_path / "turned.png")
    given = Input(str(tmp_path / "turned.png"), report="No effusion.")
    (outcome,) = open_predictor(model).read_files([given])
    assert outcome.status.startswith("refused: not an upright")
    assert list(graphs_run.values()) == [1]


@pytest.mark.parametrize(("model", "graphs"), [("chexnet", 1), ("ensemble", 2), ("vit8", 2)])
def test_the_gate_and_the_model_share_a_pass(model, graphs, graphs_run):
    (outcome,) = open_predictor(model).read_files([Input(str(sample_film()))])
    outlining = [2] * (model == "ensemble")  # Anatomy looks twice, for the ratio.
    assert list(graphs_run.values()) == [1] * graphs + outlining
    alone = Classifier(model).read(read_film(sample_film()))
    np.testing.assert_array_equal(outcome.reading.probabilities, alone.probabilities)


def test_a_whole_reading_searches_for_margins_once(monkeypatch):
    searches, find = [], preprocess.find_radiograph
    monkeypatch.setattr(preprocess, "find_radiograph", lambda x: searches.append(1) or find(x))
    assert StudyReader(["vit8"]).read([Input(str(sample_film()))]).status == "ok"
    assert len(searches) == 1


def test_a_shared_film_gives_each_model_the_image_that_training_would():
    page = np.pad(np.pad(read_film(sample_film()).pixels, 20), 50, constant_values=255)
    film, images = Film(page).shared(), set()
    for margins, borders in ((True, True), (True, False), (False, False), (True, True)):
        steps = Preprocessing(size=96, trim_margins=margins, trim_borders=borders)
        (pixels, region), (image, expected) = trim(film, steps), prepare(page, steps)
        assert region == expected and (to_square(pixels, steps) == image).all()
        images.add(image.tobytes())
    assert len(images) == 3


def test_an_edited_film_never_gets_an_earlier_result():
    model, film = Classifier("chexnet"), Film(read_film(sample_film()).pixels.copy())
    before = model.read(film).logits
    film.pixels[:100] = 128
    assert (model.read(film).logits != before).any()
    with pytest.raises(ValueError, match="read-only"):
        film.shared().pixels[:100] = 0


def test_interpreters_outlast_a_call_and_are_no_more_than_the_cores(monkeypatch):
    made, make = [], bundle.Interpreter
    monkeypatch.setattr(bundle, "Interpreter", lambda **k: made.append(1) or make(**k))
    classifier, films = Classifier("screen"), [Input(str(sample_film()))] * 6
    scores = {o.cells["p_mass"] for _ in range(3) for o in classifier.read_files(films)}
    assert len(scores) == 1
    assert 1 <= len(made) <= core_count()
