"""The settings for pools in which normal films are many, and sharpness goes with a label."""

import numpy as np
import pandas as pd

from kit.datasets.patient import Patient
from kit.datasets.studies import Studies
from kit.labels import FINDINGS
from kit.networks.layers import named_weights
from kit.systems.vit14.train import Vit14Run
from kit.training import weights
from kit.training.augment import sample_augmentation
from kit.training.losses import sample_normals
from kit.training.settings import Settings
from tests.conftest import phantom


def test_an_epoch_has_every_finding_and_other_normals_and_all_of_a_small_source():
    table = pd.DataFrame({"split": ["val"] * 2 + ["train"] * 98, "source": ["a"] * 98 + ["b"] * 2})
    truth = pd.DataFrame({"mass": np.r_[np.ones(4), np.zeros(96)]})
    rows = sample_normals(Studies.of(table, truth), 1.5)
    first, second = (set(rows(np.random.default_rng(seed))) for seed in (0, 1))
    assert len(first) == len(second) == 7 and first != second
    assert first & {0, 1, 2, 3, 98, 99} == second & {0, 1, 2, 3, 98, 99} == {2, 3, 98, 99}


def test_further_targets_can_be_cut_off_and_change_no_other_score():
    settings, random = Vit14Run.configure("tiny"), np.random.default_rng(0)
    whole, cut = (Vit14Run.stack_layers(settings, count).model() for count in (5, 3))
    whole.set_weights([random.normal(0, 0.1, weight.shape) for weight in whole.weights])
    weights.assign(cut, weights.without_last_labels(named_weights(whole), cut, 2))
    image, labels = random.normal(size=(1, 62, 62, 1)), list(FINDINGS[:5])
    for history in ("normal", labels[2]):
        ours, theirs = (
            model([image, Patient("F", history=history).vector(labels[:count])[None]])["logits"]
            for model, count in ((cut, 3), (whole, 5))
        )
        np.testing.assert_allclose(ours, theirs[:, :3], atol=1e-5)


def test_an_unknown_patient_adds_nothing():
    patient = Vit14Run.stack_layers(Vit14Run.configure("tiny"), 14).auxiliary
    random = np.random.default_rng(0)
    patient.set_weights([random.normal(0, 0.1, weight.shape) for weight in patient.weights])
    unknown, known = patient(np.array([p.vector(FINDINGS) for p in (Patient(), Patient("F"))]))
    assert np.abs(unknown).max() < 1e-5 < np.abs(known).max()


def test_compression_leaves_half_of_the_images_alone():
    settings = Settings(backbone="tiny_vit", epochs=1, learning_rate=1, compression=0.5)
    views = [sample_augmentation(settings, row, 1) for row in range(200)]
    qualities = np.array([view.jpeg_quality for view in views])
    assert 0.4 < np.mean(qualities == 100) < 0.6 and 50 <= qualities.min() < 55
    view, film = views[qualities.argmin()], phantom()
    difference = view.apply(film) - view._replace(jpeg_quality=100).apply(film).astype(float)
    assert 0 < np.abs(difference).mean() < 8


def test_shrinking_only_takes_detail_away():
    plain = Settings(backbone="tiny_vit", epochs=1, learning_rate=1)
    views = [
        sample_augmentation(plain.model_copy(update={"shrink": 0.5}), row, 1) for row in range(40)
    ]
    assert {0.5, 1} < {view.detail for view in views}
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype=np.uint8)
    for row, view in enumerate(views):
        sharp = sample_augmentation(plain, row, 1)
        np.testing.assert_array_equal(view.warp, sharp.warp)
        edges = [np.diff(v.apply(noise).astype(float)).std() for v in (view, sharp)]
        assert edges[0] == edges[1] if view.detail == 1 else edges[0] <= edges[1]
        assert view.detail > 0.5 or edges[0] < edges[1] / 2
