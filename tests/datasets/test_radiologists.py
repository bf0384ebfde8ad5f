"""Radiologists' labels as layouts."""

import numpy as np
import pandas as pd
import pytest

from kit.datasets.credits import credit
from kit.datasets.layouts.nih_expert import read_readers
from kit.datasets.loading import load_for_model, load_studies
from kit.datasets.relabel import abnormal_truth
from kit.errors import KitError
from kit.labels import FINDINGS


def write(folder, **tables):
    folder.mkdir()
    for name, text in tables.items():
        (folder / f"{name}.csv").write_text(text)
    return folder


@pytest.fixture
def nih(tmp_path):
    rows = "a.png,Mass,1\nb.png,Effusion,2\nc.png,No Finding,3\nd.png,Mass,4\n"
    return write(tmp_path / "nih", Data_Entry_2017="Image Index,Finding Labels,Patient ID\n" + rows)


def rsna(tmp_path, first="Normal"):
    rows = f"a.png,{first}\nb.png,Lung Opacity\nc.png,No Lung Opacity / Not Normal\nd.png,\n"
    boxes = "image,x,y,width,height\nb.png,256,512,256,128\n"
    return write(tmp_path / "rsna", classes="image,rsna_class\n" + rows, opacity_boxes=boxes)


def test_rsna_classes_outrank_mined_labels(nih, tmp_path):
    studies = load_studies([rsna(tmp_path), nih])
    expected = {
        "mass": [0, 0, np.nan, 1],
        "effusion": [0, 1, np.nan, 0],
        "consolidation": [0, np.nan, np.nan, 0],
        "abnormal": [0, 1, 1, np.nan],
        "lung_opacity": [0, 1, 0, np.nan],
        "normal": [1, 0, 0, 0],
    }
    np.testing.assert_array_equal(studies.targets[list(expected)], pd.DataFrame(expected))
    assert "RSNA" in credit(*studies.sources)
    assert str(tmp_path / "rsna" / "classes.csv") in studies.files()
    assert studies.table["boxes"][1] == (("lung_opacity", (0.25, 0.5, 0.5, 0.625)),)


def test_rsna_needs_nih_and_known_classes(nih, tmp_path):
    folder = rsna(tmp_path, first="Norml")
    with pytest.raises(KitError, match="NIH's films"):
        load_studies(folder)
    with pytest.raises(KitError, match="row 2: rsna_class is 'Norml'"):
        load_studies([nih, folder])


def test_readers_line_up_with_the_majority(tmp_path):
    labels, rest = "Abnormal," + ",".join(FINDINGS), ",NO" * 13
    folder = write(
        tmp_path / "expert",
        labels=f"Image ID,Patient ID,split,{labels}\n"
        f"00000001_000.png,1,val,YES,YES{rest}\n"
        f"00000002_000.png,2,test,NO,NO{rest}\n",
        readers=f"Image ID,Reader ID,{labels}\n"
        f"00000002_000.png,7,1,YES{rest}\n"
        f"00000001_000.png,7,0,NO{rest}\n00000002_000.png,8,0,NO{rest}\n",
    )
    studies = load_studies(folder)
    assert list(studies.table["split"]) == ["val", "test"]
    assert list(studies.targets["atelectasis"]) == list(studies.targets["abnormal"]) == [1, 0]
    readers = read_readers(folder, studies.table["path"])
    assert list(readers["7"]["atelectasis"]) == [0, 1]
    np.testing.assert_array_equal(readers["8"]["abnormal"], [np.nan, 0])


def test_whether_a_film_shows_anything_outlives_the_choice_of_labels(nih, tmp_path):
    few = write(tmp_path / "few", table="path,effusion\na.png,1\nb.png,0\n") / "table.csv"
    for data, expected in (
        ([nih, rsna(tmp_path)], [0, 1, 1, np.nan]),
        (nih, [1, 1, 0, 1]),
        (few, [np.nan, np.nan]),
    ):
        studies = load_for_model(data, False, ["effusion"], (), "mask")
        np.testing.assert_array_equal(abnormal_truth(studies), expected)
    assert list(abnormal_truth(studies, or_any_label=True)) == [1, 0]
