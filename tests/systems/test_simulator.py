"""The simulator's faults are measured again here, by other means than it made them."""

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from kit.datasets.loading import load_studies
from kit.errors import KitError
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.simulate import simulate
from kit.systems.quality.simulation.chest import Chest, Lungs, find_chest, lung_mask
from kit.systems.quality.simulation.exposure import motion_blur
from kit.systems.quality.simulation.framing import Field, framing_labels
from kit.systems.quality.simulation.posture import pose
from kit.systems.quality.simulation.shadows import foreign_object
from kit.systems.quality.simulation.simulator import FAULTS, add_faults, vary
from kit.systems.quality.triplets.knowledge import read_knowledge
from tests.conftest import command, save_film


def seeded(count):
    return map(np.random.default_rng, range(count))


def two_blocks():
    """Lungs 100 px high and 140 px wide, whose tops are 50 px below the edge."""
    mask = np.zeros((240, 240), np.uint8)
    mask[50:151, 50:111], mask[50:151, 130:191] = 1, 2
    return Lungs(mask)


@pytest.fixture(scope="module")
def chest():
    return find_chest(read_film(sample_film()).pixels, 256)


def test_it_makes_the_faults_of_the_knowledge_file():
    assert list(FAULTS) == read_knowledge().labels


def test_the_lungs_edges_are_found_at_other_hospitals(real_data):
    errors = []
    for path in sorted((real_data / "covid_cases/masks").iterdir())[::4]:
        film = read_film(real_data / f"covid_cases/images/{path.stem}.jpg").pixels
        masks = lung_mask(film), (read_film(path).pixels > 127).astype(np.uint8)
        found, true = (np.array(cv2.boundingRect(mask)) for mask in masks)
        errors.append(np.abs(found - true) / true[2])
    # Half of the gap between a cut-off and a sound edge.
    assert (np.median(errors, axis=0) < 0.05).all()


@pytest.mark.parametrize("degrees", [-7, 5])
def test_a_films_own_tilt_is_measured(degrees):
    film = Image.fromarray(read_film(sample_film()).pixels).resize((256, 272))
    turned = find_chest(np.array(film.rotate(degrees, Image.Resampling.BILINEAR)), 256)
    assert turned.tilt - find_chest(np.array(film), 256).tilt == pytest.approx(degrees, abs=1.5)


@pytest.mark.parametrize("own_tilt", [0, 3.5])
def test_tilts_are_counted_from_level(own_tilt):
    lungs, marks = two_blocks(), np.zeros((240, 240), np.uint8)
    for x in (-70, 70):
        y = 70 - x * np.tan(np.radians(own_tilt))
        cv2.circle(marks, (120 + x, round(y)), 3, 255, -1)
    shoulders = Chest(marks, lungs, np.array([0.0, 0, 240, 240]), own_tilt)

    def slope(faults, random):
        posed = (pose(shoulders, faults, random)[0] > 127).astype(np.uint8)
        across, down = np.abs(np.diff(cv2.connectedComponentsWithStats(posed)[3][1:], axis=0)[0])
        return np.degrees(np.arctan2(down, across))

    assert max(slope(set(), random) for random in seeded(30)) < 3
    tilted = [slope({"clavicle_height"}, random) for random in seeded(30)]
    assert 4.5 < min(tilted) < 6.5 and max(tilted) > 10


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((0, 0, 240, 240), [0, 0, 0, 0]),
        ((0, 40, 240, 240), [0, 1, 0, 0]),
        ((0, 55, 240, 240), [np.nan, 1, 0, 0]),
        ((0, 61, 240, 240), [1, 1, 0, 0]),
        ((0, 0, 240, 139), [0, 0, 1, 1]),
        ((61, 0, 240, 240), [0, 0, 0, 1]),
        ((0, 0, 186, 240), [0, 0, 0, np.nan]),
    ],
)
def test_framing_labels_follow_the_lungs(box, expected):
    labels = framing_labels(two_blocks(), Field(np.array(box, float)))
    np.testing.assert_array_equal(list(labels.values()), expected)


@pytest.mark.parametrize("turn", [-12, 9])
def test_a_turned_collimator_hides_what_its_margins_say(turn):
    field, points = Field(np.array([0.0, 0, 99, 99]), turn), np.mgrid[:99:3, :99:3].reshape(2, -1).T
    shown = field.crop(np.ones((99, 99), np.uint8), shade=0)[points[:, 1], points[:, 0]]
    margins = field.margins(points.astype(float)).min(axis=1)
    assert shown[margins > 1.5].all() and not shown[margins < -1.5].any() and margins.min() < -3


def test_blur_starts_at_four_pixels_and_moves_nothing():
    dot, lengths = np.zeros((41, 41), np.float32), []
    dot[20, 20] = 1
    for random in seeded(60):
        moments = cv2.moments(motion_blur(dot, 1.0, random))
        assert [moments[m] for m in ("m00", "m10", "m01")] == pytest.approx([1, 20, 20], abs=0.01)
        spread = [[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]
        lengths.append(np.sqrt(12 * np.linalg.eigvalsh(spread).max()))
    assert 3.9 < min(lengths) < 4.8 and max(lengths) < 13


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_changes_a_real_film_and_is_labelled(chest, fault):
    for seed in range(4):
        sound, *_ = add_faults(chest, set(), np.random.default_rng(seed))
        faulty, labels, _, boxes = add_faults(chest, {fault}, np.random.default_rng(seed))
        assert labels[fault] == 1 and not np.array_equal(sound, faulty)
        assert fault in {box.label for box in boxes}


def test_a_bedside_films_scapulae_stay_unknown(chest):
    for faults in (set(), {"scapula_overlap"}):
        copy = add_faults(chest, faults, np.random.default_rng(0), bedside=True)
        assert np.isnan(copy.labels["scapula_overlap"])


def test_an_object_is_drawn_only_where_it_shows():
    lungs, lower_half = two_blocks(), np.repeat([0, 1], 120)[:, None]
    for random in seeded(20):
        shadow = foreign_object(lungs, np.zeros((240, 240), np.float32), lower_half, random)
        assert not shadow[:120].any() and shadow[120:].max() > 0.2
        assert not foreign_object(lungs, np.full((240, 240), 255.0), lower_half, random).any()


def test_a_mirrored_chest_has_its_landmarks_mirrored(chest):
    last, mirrored = chest.pixels.shape[1] - 1, chest.mirrored
    np.testing.assert_array_equal(mirrored.lungs.walls[::-1, 0], last - chest.lungs.walls[:, 0])
    assert mirrored.tilt == -chest.tilt


def test_a_varied_copy_keeps_what_hangs_at_the_top():
    film = np.zeros((512, 512), np.uint8)
    film[:24, 150:166] = 255
    copies = [vary(film, 256, random) for random in seeded(20)]
    assert all(min(copy.shape) > 240 and (copy[:16] > 127).sum() > 60 for copy in copies)
    assert {copy[:16].sum(axis=0).argmax() < 128 for copy in copies} == {True, False}


def test_copies_keep_their_patient_and_split_and_are_marked(tmp_path):
    files = [save_film(tmp_path / f"{number}.png", number).name for number in range(1, 5)]
    splits = ["train", "train", "val", "test"]
    table = pd.DataFrame({"path": files, "patient_id": ["007", "007", "8", "9"], "split": splits})
    table.to_csv(tmp_path / "site.csv", index=False)
    done = command("simulate", "--data", tmp_path / "site.csv", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    copies = load_studies(tmp_path / "out").usable()
    assert copies.labels == list(FAULTS) and copies.sources == ["simulated_site"]
    counts = copies.table.value_counts(["patient_id", "split"]).to_dict()
    assert counts == {("007", "train"): 8, ("8", "val"): 4, ("9", "test"): 4}
    assert {p.stem for p in (tmp_path / "out/sheets").iterdir()} == {*FAULTS, "sound"}
    again = simulate(tmp_path / "site.csv", tmp_path / "again")
    np.testing.assert_array_equal(again[list(FAULTS)], copies.targets)


def test_it_overwrites_nothing_and_needs_lungs(tmp_path):
    (tmp_path / "films").mkdir()
    Image.fromarray(np.tile(np.arange(200, dtype=np.uint8), (200, 1))).save(
        tmp_path / "films/a.png"
    )
    with pytest.raises(KitError, match="not empty"):
        simulate(tmp_path / "films", tmp_path)
    with pytest.raises(KitError, match="two whole lungs in none"):
        simulate(tmp_path / "films", tmp_path / "out")
    assert not (tmp_path / "out").exists()
