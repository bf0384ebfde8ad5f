"""Films, reports and a model for the app's tests, whatever the shipped models make of them."""

import io

import numpy as np
from PIL import Image

from kit.scoring.summary import compact_curve
from kit.serving.bundle import WEIGHTS_FILE, open_bundle, write_bundle

NOTHING_TO_COMPARE = {
    "The trachea is central.": "it states or denies no finding",
    "History: large mass.": "all of it was taken for history",
    "No hay derrame pleural ni neumotórax. Corazón de tamaño normal.": "it is not in English",
}

# Absent below, present above and stated above: these decide alike on every film.
_THRESHOLDS = {
    "mass": (0, 0, 0),
    "nodule": (0, 0, 1),
    "effusion": (1, 1, 1),
    "edema": (1, 1, 1),
    "pneumothorax": (1, 1, 1),
    "atelectasis": (0, 1, 1),
}


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=0)
    return file.getvalue()


def variant(film, number):
    """The sample film with another crop and gamma, and so with other probabilities."""
    pixels = film.pixels[4 * number :, 3 * number :] / 255
    return (255 * pixels ** (1 + number / 10)).astype(np.uint8)


def own_model(folder, copy_of="chexnet", **changes):
    """It states a mass, raises a nodule, denies three findings, and cannot tell atelectasis."""
    shipped, names = open_bundle(copy_of), ("absent_below", "present_above", "stated_above")
    points = [
        point.model_copy(
            update={"validated": point.label in _THRESHOLDS, "prevalence": 0.5}
            | dict(zip(names, map(float, _THRESHOLDS.get(point.label, ())), strict=False))
        )
        for point in shipped.manifest.operating_points
    ]
    manifest = shipped.manifest.model_copy(update={"operating_points": points} | changes, deep=True)
    manifest.evaluations[1:] = []
    _make_up_scores(manifest.evaluations[0])
    files = {name: data for name, data in shipped.files().items() if name != WEIGHTS_FILE}
    return write_bundle(folder, manifest, files).folder


def _make_up_scores(evaluation):
    def counts(ill, well):
        calls = ("present", "indeterminate", "absent")
        return {
            "positives": dict(zip(calls, ill, strict=True)),
            "negatives": dict(zip(calls, well, strict=True)),
            "possible": {"positives": 0, "negatives": 0},
        }

    evaluation["thresholds"]["effusion"] |= counts((20, 0, 0), (0, 0, 31))
    evaluation["thresholds"]["edema"] |= counts((20, 0, 0), (0, 26, 5))
    for scores in evaluation["labels"].values():
        scores["curve"] = compact_curve(np.array([0, 1, 0, 1]), np.arange(4.0))
    evaluation.pop("abnormality", None)
    rates = {"sensitivity": {"value": 0.75}, "specificity": {"value": 0.9}}
    reader = {"set_the_truth": False, "labels": {"effusion": rates}}
    evaluation["readers"] = {"labels": [], "by_reader": {"A": reader}}
