"""Films with planted identifiers, and independent readers of the results."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom import uid

from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from tests.conftest import ROOT
from tests.imaging.dicom_files import dataset

STUDY_ROOT = "1.2.826.0.1.3680043.8.498.77077"
SECRETS = ("Quixote", "ID4711", "ACC0815", STUDY_ROOT)


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


@cache
def chest(other=False):
    """The other one is cut and darkened, so that it shows some findings more and some less."""
    pixels = read_film(sample_film()).pixels
    return ((pixels[30:-60, 20:-20] / 255) ** 2 * 255).astype(np.uint8) if other else pixels


def film(study=1, number=1, pixels=None, **header):
    usual = {
        "PatientName": "Quixote^Don",
        "PatientID": "ID4711",
        "AccessionNumber": "ACC0815",
        "StudyDate": "20240131",
        "ViewPosition": "PA",
        "StudyInstanceUID": f"{STUDY_ROOT}.{study}",
        "SeriesInstanceUID": f"{STUDY_ROOT}.{study}.{number}",
        "SOPInstanceUID": f"{STUDY_ROOT}.{study}.{number}.1",
    }
    given = {name: value for name, value in (usual | header).items() if value is not None}
    return dataset(chest() if pixels is None else pixels, **given)


def save(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    source.save_as(path, enforce_file_format=True)
    return path


def is_report(result):
    return result.SOPClassUID == uid.EnhancedSRStorage


def groups(report):
    """The measurement groups by name, as highdicom's reader of TID 1500 finds them."""
    content = highdicom.sr.EnhancedSR.from_dataset(report).content
    return {group.tracking_identifier: group for group in content.get_image_measurement_groups()}


def numbers(report):
    return {name: group.get_measurements()[0].value for name, group in groups(report).items()}


def numbers_in(summary):
    others = {name: summary[name] for name in ("ctr", "abnormality") if summary[name]}
    return pytest.approx(summary["probabilities"] | others, rel=1e-4)


def texts(report):
    return "\n".join(e.value for e in report.iterall() if e.keyword == "TextValue")


def errors_in(result, path):
    """What dicom3tools and dcmtk find wrong with it."""
    pydicom.dcmwrite(path, result, enforce_file_format=True)
    lines = [["dciodvfy", path], *([["dsrdump", "-q", "-ll", "warn", path]] * is_report(result))]
    said = b"".join(subprocess.run(line, capture_output=True).stderr for line in lines)
    assert b"SCImage" in said or b"EnhancedSR" in said
    return [line for line in said.splitlines() if line.startswith((b"Error", b"E:", b"F:", b"W:"))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def until(condition, seconds=90):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.05)
    return found


@contextmanager
def started(name, log, *options, before=(), env=None):
    """`python -m kit.NAME`, once it listens."""
    line = [*before, sys.executable, "-m", f"kit.{name}", *map(str, options)]
    with (
        log.open("w") as file,
        subprocess.Popen(line, stdout=file, stderr=file, cwd=ROOT, env=env) as process,
    ):
        try:
            until(lambda: "listening" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            process.terminate()
