import csv
import io
import re
import shutil
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from threading import Barrier

import numpy as np
import psutil
import pytest
import streamlit as st
from PIL import Image
from streamlit.testing.v1 import AppTest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from kit.datasets.inputs import Input
from kit.datasets.patient import Patient
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.labels import display_name
from kit.read import read
from kit.scoring.summary import compact_curve
from kit.serving.bundle import describe, open_bundle, shipped_models
from kit.serving.classifier import Classifier
from kit.serving.study_reader import StudyReader
from tests.apps.server import serving, uploaded_bytes, visiting
from tests.conftest import ROOT
from tests.imaging.dicom_files import dicom

VIT14, VIT8, OWN_REPORT = "With patient data (vit14)", "Classes (vit8)", "Your report"
ROW = re.compile(r"<tr class=.*?<td>(.*?)</td><td>(?:<span.*?>(.*?)</span>)?</td><td>(.*?)%")
MARKUP = "=1+1 <img src=x> ![a](b) **c**.png"


@pytest.fixture(autouse=True)
def main_module_restored(monkeypatch):
    """Streamlit leaves its script as `__main__`, which later tests' child processes would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture(scope="module")
def film():
    return read_film(sample_film())


@pytest.fixture
def app():
    return run(AppTest.from_file(str(ROOT / "apps/demo.py"), default_timeout=120))


def run(changed):
    app = changed.run()
    assert not app.exception
    return app


def on_tab(app, name, change=None):
    """AppTest forgets the open tab at each run."""
    app.session_state["tab"] = name
    return run(change or app)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=0)
    return file.getvalue()


def variant(film, number):
    """The sample film with another crop and gamma, and so with other probabilities."""
    pixels = film.pixels[4 * number :, 3 * number :] / 255
    return (255 * pixels ** (1 + number / 10)).astype(np.uint8)


def upload(app, files):
    return run(app.file_uploader[0].set_value([(*file, "image/png") for file in files.items()]))


def labelled(widgets, label):
    return next(widget for widget in widgets if widget.label == label)


def html(block):
    return "".join(element.proto.body for element in block.get("html"))


def shown_findings(page):
    rows = ROW.findall(unescape(page))
    return {name.lower(): (call, float(chance.lstrip("<>"))) for name, call, chance in rows}


def expected_findings(reading):
    return {
        display_name(label, len(reading.labels)): (call, pytest.approx(100 * chance, abs=0.101))
        for label, call, chance in zip(
            reading.labels, reading.calls, reading.probabilities, strict=True
        )
        if call != "not validated"
    }


def test_it_opens_on_the_sample_film_as_kit_read_reads_it(app, film):
    (study,), findings = read(sample_film()), html(app.tabs[0])
    assert shown_findings(findings) == expected_findings(Classifier("chexnet").read(film))
    assert app.text_area[0].value == study["report"]
    apart = findings.partition("Not assessed")[2]
    assert study["not_assessed"] and all(n.capitalize() in apart for n in study["not_assessed"])
    mass = open_bundle("chexnet").manifest.evaluations[0]["thresholds"]["mass"]["present"]
    rates = (f"<td>{mass[name]['value']:.0%}</td>" for name in ("sensitivity", "ppv_at_prevalence"))
    assert "".join(rates) in findings


def test_controls_change_the_result_and_run_no_encoder(app, film, monkeypatch):
    reader, vit14, vit8 = StudyReader(), Classifier("vit14"), Classifier("vit8")
    study, older = reader.read([Input(str(sample_film()))]), Patient("M", "AP", 80, "edema")
    with_patient, classes = vit14.read(film, older), vit8.read(film)
    looks, look = [], Classifier.forward_main
    monkeypatch.setattr(Classifier, "forward_main", lambda s, x: looks.append(s) or look(s, x))

    def picture():
        return re.search('data:image[^"]*', html(app))[0]

    pictures = {picture()}
    run(labelled(app.selectbox, "Heat map of").set_value("effusion"))
    pictures.add(picture())
    run(app.toggle[0].set_value(False))
    assert len(pictures | {picture()}) == 3
    run(app.text_area[0].set_value("My own words."))
    run(app.radio[0].set_value("Greedy search"))
    assert app.text_area[0].value == reader.draft(study.films, beam=1).text
    run(app.switch_page("screens/films.py"))
    run(app.switch_page("screens/study.py"))
    assert run(app.radio[0].set_value("Beam search")).text_area[0].value == "My own words."
    assert not looks

    on_tab(app, VIT14)
    labelled(app.selectbox, "Sex").set_value("M")
    labelled(app.selectbox, "View").set_value("AP")
    app.number_input[0].set_value(80)
    on_tab(app, VIT14, app.multiselect[0].set_value(["edema"]))
    assert shown_findings(html(app.tabs[3])) == expected_findings(with_patient)
    assert shown_findings(html(on_tab(app, VIT8).tabs[4])) == expected_findings(classes)
    assert "None of the other seven" in html(app) and "normal" not in html(app.tabs[4]).lower()
    on_tab(app, VIT14)
    assert [model.manifest.system for model in looks] == ["vit14", "vit8"]


def test_a_report_is_compared_with_the_film_and_names_nobody(app, monkeypatch):
    def compare(report):
        box = labelled(on_tab(app, OWN_REPORT).text_area, "Your report of this study")
        return html(on_tab(app, OWN_REPORT, box.set_value(report)))

    assert "No conflict" in compare("There are several masses.")
    monkeypatch.delattr(Classifier, "forward_main")
    page = compare("Mr <b>Planted</b> has no mass.")
    assert "<b>Mass.</b> Your report says absent" in page and "“no mass”" in page
    assert "planted" not in page.lower().replace(re.search("data:image[^>]*", page)[0].lower(), "")
    assert "over the limit" in compare("x" * 100_001)


def test_a_fault_is_shown_with_its_advice_and_its_map(app, tmp_path):
    shipped, strict = open_bundle("quality"), {"validated": True, "present_above": 0.0}
    points = [
        point.model_copy(update=strict if point.label == "motion_blur" else {"validated": False})
        for point in shipped.manifest.operating_points
    ]
    folder = shutil.copytree(shipped.folder, tmp_path / "strict")
    describe(folder, shipped.manifest.model_copy(update={"operating_points": points}))
    app.session_state["own_models"] = {"quality": str(folder)}
    page = unescape(html(run(app)))
    assert shipped.manifest.details["faults"]["motion_blur"]["advice"] in page
    assert "12 of 13 faults are not assessed" in page
    run(labelled(app.selectbox, "Heat map of").set_value("motion_blur"))
    assert "the quality model's evidence" in unescape(html(app))


def test_what_cannot_be_read_gets_a_reason_and_no_findings(app, film):
    for content, reason in (
        (dicom(film.pixels)[:999], "truncated"),
        (png(film.pixels.T), "not an upright frontal chest film"),
    ):
        page = html(upload(app, {MARKUP: content}))
        assert reason in page and not shown_findings(page) and not app.text_area
        assert MARKUP in unescape(page) and "<img src=x" not in page
    assert "Sample film" in html(run(app.file_uploader[0].clear()))


def test_many_films_give_a_row_a_study_and_a_csv(app, film, monkeypatch, tmp_path):
    header = {"StudyInstanceUID": "1.2.3", "PatientID": "PLANTED7", "PatientName": "Planted^Ann"}
    files = {
        MARKUP: png(variant(film, 1)),
        "lateral.dcm": dicom(film.pixels, ViewPosition="LL", **header),
        "empty.png": b"x",
        "frontal.dcm": dicom(variant(film, 2), ViewPosition="PA", **header),
    }
    downloads = []
    upload(app, files)
    monkeypatch.setattr(st, "download_button", lambda _, data, *a, **k: downloads.append(data))
    table = run(app.switch_page("screens/films.py")).dataframe[0].value
    assert set(table["path"]) == {MARKUP, "frontal.dcm", "empty.png"}
    assert table["priority"].dropna().is_monotonic_decreasing
    app.session_state["table"] = {"selection": {"rows": [table.index.get_loc(1)]}}
    page = html(run(run(app).switch_page("screens/study.py")))
    assert shown_findings(page)["mass"][1] == pytest.approx(100 * table["p_mass"][1], abs=0.06)
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    read(list(files), csv="command.csv")
    rows = list(csv.DictReader(io.StringIO(downloads[0])))
    assert rows == list(csv.DictReader(io.StringIO((tmp_path / "command.csv").read_text(), None)))
    assert rows[0]["path"] == f"./{MARKUP}" and "planted" not in downloads[0].lower()


def test_each_model_has_a_card_and_a_chart(app):
    run(app.switch_page("screens/models.py"))
    for system in shipped_models():
        run(app.segmented_control[0].set_value(system))
        assert app.tabs[1].markdown[0].value.startswith(f"# {system}")
        assert app.tabs[0].get("vega_lite_chart")


def test_a_bundle_of_ones_own_is_used_by_that_visitor_alone(app, film, monkeypatch, tmp_path):
    shipped, folder = open_bundle("chexnet"), tmp_path / "runs/mine/bundle"
    shutil.copytree(shipped.folder, folder)
    points = [
        point.model_copy(update={"bias": point.bias - 2})
        for point in shipped.manifest.operating_points
    ]
    mine = shipped.manifest.model_copy(
        update={"operating_points": points, "preset": "![a](b)"}, deep=True
    )
    for scores in mine.evaluations[0]["labels"].values():
        scores["curve"] = compact_curve(np.array([0, 1, 0, 1]), np.arange(4.0))
    describe(folder, mine)
    monkeypatch.chdir(tmp_path)
    run(app.switch_page("screens/models.py"))
    run(labelled(app.selectbox, "Use a model of your own").set_value("runs/mine"))
    assert len(app.get("vega_lite_chart")) == 3 and "![" not in app.tabs[1].markdown[0].value
    expected = expected_findings(Classifier(folder).read(film))
    assert shown_findings(html(run(app.switch_page("screens/study.py")))) == expected
    other = run(AppTest.from_file(str(ROOT / "apps/demo.py"), default_timeout=120))
    assert shown_findings(html(other)) != expected

    describe(folder, mine.model_copy(update={"evaluations": []}))
    assert "no scores" in run(app.switch_page("screens/models.py")).tabs[0].markdown[0].value
    (folder / "classifier.tflite").write_bytes(b"")
    assert "is damaged" in html(run(app.switch_page("screens/study.py")))
    run(run(app.switch_page("screens/models.py")).button[0].click())
    assert shown_findings(html(run(app.switch_page("screens/study.py"))))


def test_models_with_other_labels_get_a_tab_each(app, film, tmp_path):
    usual, shipped = shown_findings(html(app.tabs[0])), open_bundle("vit8")
    run(app.switch_page("screens/models.py"))
    for system in ("custom", "chexnet"):
        folder = shutil.copytree(shipped.folder, tmp_path / system / "mine")
        describe(folder, shipped.manifest.model_copy(update={"system": system}))
        app.session_state["folder"] = None
        labelled(app.selectbox, "Use a model of your own").options.append(str(folder))
        run(labelled(app.selectbox, "Use a model of your own").set_value(str(folder)))
    run(app.switch_page("screens/study.py"))
    assert [tab.label for tab in app.tabs[5:]] == ["custom_mine", "chexnet_mine"]
    assert shown_findings(html(app.tabs[0])) == usual
    expected = expected_findings(Classifier("vit8").read(film))
    assert shown_findings(html(on_tab(app, "custom_mine").tabs[5])) == expected
    run(run(app.switch_page("screens/models.py")).segmented_control[0].set_value("custom_mine"))
    run(app.button[0].click())
    assert len(run(app.switch_page("screens/study.py")).tabs) == 6


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("elsewhere")) as (port, process):
        yield port, process, folder


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the bytes written")
def test_started_elsewhere_it_is_local_silent_and_writes_no_upload(server, film):
    port, process, folder = server
    large = film.pixels.repeat(4, 0).repeat(4, 1)  # Over 3 MB.
    with visiting(port) as visitor:
        assert "Sample film" in visitor.open()
        assert not visitor.session.config.gather_usage_stats
        written = psutil.Process(process.pid).io_counters().write_chars
        assert shown_findings(visitor.upload("a.png", png(large)))
        assert psutil.Process(process.pid).io_counters().write_chars - written < 1_000_000
    sockets = psutil.Process(process.pid).net_connections()
    assert {end.ip for one in sockets for end in (one.laddr, one.raddr) if end} <= {
        "127.0.0.1",
        "::1",
    }
    assert not list(folder.iterdir())


def test_it_answers_only_to_its_own_host_names(server):
    def open_as(host):
        link = socket.create_connection(("127.0.0.1", server[0]))
        with connect(f"ws://{host}:{server[0]}/_stcore/stream", sock=link, proxy=None):
            pass

    open_as("127.0.0.1")
    with pytest.raises(InvalidStatus, match="403"):
        open_as("elsewhere.invalid")


def test_uploads_are_dropped_when_the_page_closes(server, film):
    with visiting(server[0]) as visitor:
        visitor.open()
        visitor.upload("a.png", content := png(film.pixels))
        assert uploaded_bytes(server[0]) >= len(content)
    deadline = time.monotonic() + 30
    while uploaded_bytes(server[0]):
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_ten_visitors_at_once_each_get_their_own_result(server, film):
    films, together = [variant(film, number) for number in range(10)], Barrier(10, timeout=120)

    def visit(number):
        with visiting(server[0]) as visitor:
            visitor.open()
            together.wait()
            content = dicom(films[number]) if number % 2 else png(films[number])
            return visitor.upload("film", content)

    with ThreadPoolExecutor(10) as pool:
        shown = list(map(shown_findings, pool.map(visit, range(10))))
    chexnet = Classifier("chexnet")
    expected = [expected_findings(chexnet.read(read_film(png(pixels)))) for pixels in films]
    assert np.array_equal([[one == other for other in expected] for one in shown], np.eye(10))
