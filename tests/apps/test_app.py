import csv
import io
import json
import re
import shutil
import socket
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from html import unescape
from threading import Barrier

import numpy as np
import psutil
import pytest
from streamlit.testing.v1 import AppTest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from kit.datasets.inputs import Input
from kit.datasets.patient import Patient
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.labels import FINDINGS, display_name
from kit.read import read
from kit.serving.bundle import describe, open_bundle, shipped_models
from kit.serving.classifier import Classifier
from kit.serving.decisions import grade
from kit.serving.study_output import study_page
from kit.serving.study_reader import StudyReader
from tests.apps.inputs import NOTHING_TO_COMPARE, own_model, png, variant
from tests.apps.visitor import uploaded_bytes, visiting
from tests.conftest import ROOT
from tests.imaging.dicom_files import dicom
from tools.picture_app import serving

VIT14, VIT8 = "With patient data", "Classes"
CELLS = re.compile(r"<td.*?>(?:<span.*?>)?(.*?)(?:</span>)?</td>")
MARKUP = "=1+1 <img src=x> ![a](b) **c**.png"


@pytest.fixture(autouse=True)
def main_module_restored(monkeypatch):
    """Streamlit leaves its script as `__main__`, which later tests' child processes would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture(scope="module")
def film():
    return read_film(sample_film())


@pytest.fixture(scope="module")
def reader():
    return StudyReader()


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


def upload(app, files):
    return run(app.file_uploader[0].set_value([(*file, "image/png") for file in files.items()]))


def labelled(widgets, label):
    return next(widget for widget in widgets if widget.label == label)


def html(block):
    return "".join(element.proto.body for element in block.get("html"))


def rows_of(page):
    tables = re.findall(r'<table class="findings">.*?<tbody>(.*?)</tbody>', page, re.DOTALL)
    rows = unescape("".join(tables[:1])).split("</tr>")[:-1]
    return {name.lower().partition(",")[0]: rest for name, *rest in map(CELLS.findall, rows)}


def shown_findings(page):
    return {name: (row[0], float(row[1].strip("<>%"))) for name, row in rows_of(page).items()}


def expected_findings(model, *arguments):
    reading, manifest = model.read(*arguments), model.manifest
    each = zip(manifest.operating_points, reading.calls, reading.probabilities, strict=True)
    return {
        display_name(point.label, len(reading.labels)).lower(): (
            call if manifest.multiclass else grade(point, call, chance),
            pytest.approx(100 * chance, abs=0.101),
        )
        for point, call, chance in each
        if call != "not validated"
    }


def assert_calls_follow_the_thresholds(page):
    assert rows_of(page)
    for call, *cells in rows_of(page).values():
        chance, absent, possible, present = (
            float(cell.strip("<>%")) if "%" in cell else np.inf for cell in cells[:4]
        )
        low, high = {
            "absent": (0, absent),
            "indeterminate": (absent, min(possible, present)),
            "possible": (possible, present),
            "present": (present, 100),
        }[call]
        assert low <= chance <= high


def use_folder(app, folder):
    labelled(app.text_input, "Use a model of your own").set_value(str(folder))
    return run(labelled(app.button, "Use this model").click())


def saved(app):
    return json.loads(app.get("bidi_component")[-1].proto.json)["text"]


def test_it_opens_on_the_sample_film_as_kit_read_reads_it(app, film, reader):
    study, findings = reader.read([Input(str(sample_film()))]).summary(), html(app.tabs[0])
    assert shown_findings(findings) == expected_findings(reader.classifier, film)
    assert_calls_follow_the_thresholds(findings)
    assert app.text_area[0].value == study["report"]
    apart = findings.partition("Not assessed")[2].lower()
    assert all(name.replace("_", " ") in apart for name in study["not_assessed"])
    answer = re.search('<section class="answer".*?</section>', html(app), re.DOTALL)[0]
    assert float(re.search(r"<b>(\d+)%", answer)[1]) == pytest.approx(
        100 * study["abnormality"], abs=1
    )
    raised = re.findall('class="call">([^,<]*)', answer)
    assert [name.lower().replace(" ", "_") for name in raised] == study["findings"]


def test_controls_change_the_result_and_run_no_encoder(app, film, reader, monkeypatch):
    study, older = reader.read([Input(str(sample_film()))]), Patient("M", "AP", 80, "edema")
    with_patient = expected_findings(Classifier("vit14"), film, older)
    classes = expected_findings(Classifier("vit8"), film)
    looks, look = [], Classifier.forward_main
    monkeypatch.setattr(Classifier, "forward_main", lambda s, x: looks.append(s) or look(s, x))

    def picture():
        return re.search('data:image[^"]*', html(app))[0]

    run(labelled(app.toggle, "Heat map").set_value(True))
    pictures = {picture()}
    run(labelled(app.selectbox, "Heat map of").set_value(study.findings[-1].label))
    pictures.add(picture())
    run(app.toggle[0].set_value(False))
    assert len(pictures | {picture()}) == 3
    run(app.radio[0].set_value("Word by word"))
    assert app.text_area[0].value == reader.draft(study.films, study.draft.facts, 1).text
    run(app.text_area[1].set_value("No effusion."))
    assert "Not compared" in html(app) and not looks
    assert "over the limit" in html(run(app.text_area[1].set_value("x" * 100_001)))

    on_tab(app, VIT14)
    labelled(app.selectbox, "Sex").set_value("M")
    labelled(app.selectbox, "View").set_value("AP")
    app.number_input[0].set_value(80)
    on_tab(app, VIT14, app.multiselect[0].set_value(["edema"]))
    assert shown_findings(html(app.tabs[3])) == with_patient
    if "No thresholds were fitted" not in html(app.tabs[3]):
        assert_calls_follow_the_thresholds(html(app.tabs[3]))
    assert shown_findings(html(on_tab(app, VIT8).tabs[4])) == classes
    assert "None of the other seven" in html(app) and "normal" not in html(app.tabs[4]).lower()
    on_tab(app, VIT14)
    assert [model.manifest.system for model in looks] == ["vit14", "vit8"]


def test_a_reading_says_what_was_compared_and_names_nobody(tmp_path):
    reader = StudyReader([own_model(tmp_path)])
    reading = reader.read([Input(str(sample_film()))])

    def given(report):
        study = replace(reading, fused=reader.compare(reading.films, report))
        return study.summary(), re.sub('"data:[^"]*', "", study_page(study))

    summary, page = given(
        "History: edema.\nFindings: Mr <b>Planted</b> has no mass. No effusion. No atelectasis. "
        "Possible pneumothorax. Hiatal hernia."
    )
    assert summary["disagreements"] == ["mass"] and summary["compared"] == ["mass", "effusion"]
    assert summary["cautions"] == reading.cautions
    assert {
        "edema": "not in what was read of the report",
        "nodule": "raised on the film, but not in what was read of the report",
        "atelectasis": "indeterminate on the film",
        "pneumothorax": "uncertain in the report",
        "hernia": "not assessed by the model",
    }.items() <= summary["not_compared"].items()
    assert sorted([*summary["compared"], *summary["not_compared"]]) == sorted(FINDINGS)
    assert "“no mass”" in page and "agreement:</b> effusion." in page and "Planted" not in page
    for report, cause in NOTHING_TO_COMPARE.items():
        summary, page = given(report)
        assert not summary["compared"] and cause in summary["cautions"][-1]
        assert cause in page and "agreement" not in page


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
    labelled(app.toggle, "Heat map").set_value(True)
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
    page = html(run(upload(app, files).switch_page("screens/films.py")))
    assert MARKUP in unescape(page) and "<img src=x" not in page and "planted" not in page.lower()
    download = saved(run(labelled(app.button, "Download CSV").click()))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    read(list(files), csv="command.csv")
    with open("command.csv", newline="") as file:
        expected = sorted(csv.DictReader(file), key=lambda row: -float(row["priority"] or -1))
    assert list(csv.DictReader(io.StringIO(download))) == expected
    assert {row["path"] for row in expected} == {f"./{MARKUP}", "frontal.dcm", "empty.png"}
    assert "planted" not in download.lower()


def test_many_films_are_read_side_by_side_once_and_none_past_the_limit(app, monkeypatch):
    readings, read_one, pair = [], StudyReader.read, Barrier(2, timeout=60)

    def read_in_pairs(reader, inputs):
        readings.append(inputs[0].path)
        pair.wait()
        return read_one(reader, inputs)

    run(app.switch_page("screens/films.py"))
    monkeypatch.setattr(StudyReader, "read", read_in_pairs)
    files = {f"{number}.png": b"x" for number in range(201)}
    assert "Over the limit, so not read: 201" in html(upload(app, files)) and not readings
    del files["200.png"]
    assert html(run(upload(app, files))).count('type="radio"') == 200
    assert sorted(readings) == sorted(files)


def test_each_model_has_a_card_and_a_chart(app):
    run(app.switch_page("screens/models.py"))
    for name in shipped_models():
        run(app.pills[0].set_value(name))
        assert app.tabs[1].markdown[0].value.startswith(f"# {name}")
        is_drawn = app.tabs[0].get("vega_lite_chart") or "agreement" in html(app.tabs[0])
        assert bool(is_drawn) == bool(open_bundle(name).manifest.evaluations)


def test_a_bundle_of_ones_own_is_used_by_that_visitor_alone(app, film, monkeypatch, tmp_path):
    folder = own_model(tmp_path / "runs/mine/bundle", "chexnet", preset="![a](b)")
    monkeypatch.chdir(tmp_path)
    run(app.switch_page("screens/models.py"))
    run(app.selectbox[0].set_value("runs/mine"))
    run(labelled(app.button, "Use this model").click())
    assert len(app.get("vega_lite_chart")) == 3 and "![" not in app.tabs[1].markdown[0].value
    expected = expected_findings(Classifier(folder), film)
    assert shown_findings(html(run(app.switch_page("screens/study.py")))) == expected
    other = run(AppTest.from_file(str(ROOT / "apps/demo.py"), default_timeout=120))
    assert shown_findings(html(other)) != expected and "own model" not in html(other)

    describe(folder, open_bundle(folder).manifest.model_copy(update={"evaluations": []}))
    assert "no scores" in run(app.switch_page("screens/models.py")).tabs[0].markdown[0].value
    (folder / "classifier.tflite").write_bytes(b"")
    assert "is damaged" in html(run(app.switch_page("screens/study.py")))
    shutil.rmtree(folder)
    run(app.switch_page("screens/models.py"))
    run(labelled(app.button, "Use the shipped model").click())
    assert shown_findings(html(run(app.switch_page("screens/study.py"))))


def test_models_with_other_labels_get_a_tab_each(app, film, tmp_path):
    usual, shipped = shown_findings(html(app.tabs[0])), open_bundle("vit8")
    run(app.switch_page("screens/models.py"))
    for system in ("custom", "chexnet"):
        folder = shutil.copytree(shipped.folder, tmp_path / system / "mine")
        describe(folder, shipped.manifest.model_copy(update={"system": system}))
        use_folder(app, folder)
    run(app.switch_page("screens/study.py"))
    assert [tab.label for tab in app.tabs[5:]] == ["custom_mine", "chexnet_mine"]
    assert shown_findings(html(app.tabs[0])) == usual
    expected = expected_findings(Classifier("vit8"), film)
    assert shown_findings(html(on_tab(app, "custom_mine").tabs[5])) == expected
    run(run(app.switch_page("screens/models.py")).pills[0].set_value("custom_mine"))
    run(labelled(app.button, "Remove this model").click())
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


def test_ten_visitors_at_once_each_get_their_own_result(server, film, reader):
    films, together = [variant(film, number) for number in range(10)], Barrier(10, timeout=120)

    def visit(number):
        with visiting(server[0]) as visitor:
            visitor.open()
            together.wait()
            content = dicom(films[number]) if number % 2 else png(films[number])
            return visitor.upload("film", content)

    with ThreadPoolExecutor(10) as pool:
        shown = list(map(shown_findings, pool.map(visit, range(10))))
    expected = [expected_findings(reader.classifier, read_film(png(pixels))) for pixels in films]
    assert np.array_equal([[one == other for other in expected] for one in shown], np.eye(10))


def test_a_click_copies_no_upload(app, film):
    size = 50_000_000
    upload(app, {"large.png": png(film.pixels).ljust(size, b"\0")})
    tracemalloc.start()
    try:
        run(app)
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
