"""The app in headless Chromium, used as a visitor would. Skipped where that is not installed."""

import csv
import io
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.read import read
from kit.serving.bundle import open_bundle, write_bundle
from tests.apps.inputs import NOTHING_TO_COMPARE, own_model, png, variant
from tests.imaging.dicom_files import dicom
from tools.picture_app import CHROMIUM, browsing, serving

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed"),
]

DRAFT, EDIT = "The draft, for you to edit", "Edited <i>by me</i>."
# The text of whatever sticks out of the window, or of a box that cuts it off.
CUT_OFF = """() => [...document.querySelectorAll("[data-testid=stMain] :not(svg *, style)")]
  .filter(one => one.checkVisibility() && one.clientWidth > 1 && one.clientHeight > 1)
  .filter(one => !one.closest("[data-testid=stMarkdownContainer] table, pre"))
  .filter(one => one.getBoundingClientRect().right > innerWidth + 1
    || (getComputedStyle(one).overflowX != "visible" && one.scrollWidth > one.clientWidth + 1))
  .map(one => one.value || one.innerText)"""


@pytest.fixture(scope="module")
def films():
    film = read_film(sample_film())
    return [variant(film, number)[::2, ::2].copy() for number in range(4)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The app's folder, with one sound run."""
    folder = tmp_path_factory.mktemp("home")
    own_model(folder / "runs/mine/bundle")
    return folder


@pytest.fixture(scope="module")
def browser(home):
    with serving(home) as (port, _), browsing(port) as context:
        yield context


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        hosts = set()
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.goto("/films")
        expect(rows(page)).to_contain_text(["Sample film"])
        yield page
        assert not page.get_by_test_id("stException").count()
        assert hosts - {None} == {"localhost"}


def upload(page, *files):
    given = [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files]
    page.set_input_files("input[type=file]", given)


def rows(page):
    return page.locator(".studies .file b")


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def settle(page):
    page.wait_for_timeout(300)
    page.locator("[data-test-script-state=notRunning]").wait_for()


def tick(page, name):
    press(page, name, "radio")
    expect(page.locator(".studies .chosen b")).to_have_text(name)


def sort_by(page, heading, direction="descending"):
    press(page, heading)
    expect(page.locator(f"[aria-sort={direction}]")).to_have_text(heading)


def expect_study(page, name):
    expect(page.locator("figcaption")).to_contain_text(re.compile(rf"^{re.escape(name)}\s*(·|The)"))


def download(page, button):
    with page.expect_download() as started:
        press(page, button)
    return started.value.path().read_text(encoding="utf-8")


def table(page):
    return list(csv.DictReader(io.StringIO(download(page, "Download CSV"))))


def use_folder(page, folder):
    page.get_by_label("Use a model of your own").fill(folder)
    page.keyboard.press("Enter")


def use_own_model(page):
    press(page, "Models", "link")
    use_folder(page, "runs/mine")
    expect(page.locator(".own")).to_be_visible()


def test_the_ticked_study_opens_whatever_files_come_and_go(page, films):
    upload(page, ("a.png", png(films[0])), ("b.png", png(films[1])))
    tick(page, "b.png")
    upload(page, ("c.png", png(films[2])))
    expect(rows(page)).to_have_count(3)
    press(page, "Remove a.png")
    expect(rows(page)).to_have_count(2)
    press(page, "Open the ticked study", "link")
    expect_study(page, "b.png")

    press(page, "Many films", "link")
    tick(page, "c.png")
    press(page, "Remove c.png")
    expect(rows(page)).to_have_text(["b.png"])
    expect(page.locator(".studies :checked, .studies [data-open]")).to_have_count(0)


def test_the_order_and_the_tick_last_and_the_csv_follows_them(page, films):
    upload(page, ("e.png", b"x"), *((f"{at}.png", png(one)) for at, one in enumerate(films)))
    expect(rows(page)).to_have_count(5)
    sort_by(page, "Abnormality")
    falling = table(page)
    scores = [float(row["abnormality"]) for row in falling[:-1]]
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == 4
    expect(rows(page)).to_have_text([row["path"] for row in falling])

    sort_by(page, "Abnormality", "ascending")
    rising = [row["path"] for row in reversed(falling[:-1])] + ["e.png"]
    tick(page, rising[1])
    press(page, f"Open {rising[1]}")
    expect_study(page, rising[1])
    page.go_back()
    expect(rows(page)).to_have_text(rising)
    expect(page.get_by_role("radio", name=rising[1])).to_be_checked()
    assert [row["path"] for row in table(page)] == rising


def test_two_files_of_one_name_can_be_told_apart(page, films):
    upload(page, ("IM1", png(films[0])), ("IM1", png(films[3])))
    expect(rows(page)).to_have_count(2)
    assert len({one.get_attribute("src") for one in page.locator(".studies img").all()}) == 2
    scores = {row["path"]: row["abnormality"] for row in table(page)}
    assert scores.keys() == {"IM1", "IM1 (2)"}
    page.get_by_role("button", name="Remove IM1").first.click()
    expect(rows(page)).to_have_text(["IM1 (2)"])
    assert table(page)[0]["abnormality"] == scores["IM1 (2)"] != scores["IM1"]


def test_an_edit_outlasts_another_wording_a_lateral_and_another_model(page, films):
    header = {"StudyInstanceUID": "1.2.3", "PatientID": "7"}
    upload(page, ("pa.dcm", dicom(films[1], ViewPosition="PA", **header)))
    expect(rows(page)).to_have_text(["pa.dcm"])
    press(page, "Read a study", "link")
    press(page, "Draft", "tab")
    page.get_by_label(DRAFT).fill(EDIT)
    page.get_by_text("Word by word").click()
    expect(page.get_by_role("button", name="Discard my edit")).to_be_visible()
    upload(page, ("lateral.dcm", dicom(films[1].T.copy(), ViewPosition="LL", **header)))
    expect_study(page, "pa.dcm and 1 more")
    settle(page)
    expect(page.get_by_label(DRAFT)).to_have_value(EDIT)

    use_own_model(page)
    press(page, "Read a study", "link")
    press(page, "Draft", "tab")
    newer = page.locator(".quoted")
    expect(newer).to_contain_text("mass")
    expect(page.get_by_label(DRAFT)).to_have_value(EDIT)
    text = newer.text_content()
    press(page, "Discard my edit")
    expect(page.get_by_label(DRAFT)).to_have_value(text)


def test_every_download_holds_an_edit_made_just_before(page, films, tmp_path):
    file = tmp_path / "=<i>*film*.dcm"
    file.write_bytes(dicom(films[2], PatientID="PLANTED7"))
    (expected,) = read(file)
    page.set_input_files("input[type=file]", file)
    expect(rows(page)).to_have_text([file.name])
    press(page, "Read a study", "link")
    press(page, "Draft", "tab")
    draft = page.get_by_label(DRAFT)
    expect(draft).to_have_value(expected["report"])
    draft.fill("First.")
    assert download(page, "Download as text") == "First."
    draft.fill(EDIT)
    saved = download(page, "Download the whole reading")
    assert "Edited &lt;i&gt;by me" in saved and "PLANTED" not in saved and "*film*" not in saved
    draft.fill("Last.")
    page.get_by_role("link", name="Many films").evaluate(
        "link => { document.activeElement.blur(); link.click() }"  # At once, as a tap may.
    )
    expect(rows(page)).to_have_count(1)
    (row,) = table(page)
    assert (row["path"], row["report"]) == (f"./{file.name}", "Last.")
    press(page, "Read a study", "link")
    expect(draft).to_have_value("Last.")


def test_a_report_is_held_against_the_findings_tab_and_told_what_was_compared(page):
    def compare(report):
        page.get_by_label("Your report of this study").fill(report)
        press(page, "Compare")
        return page.get_by_role("tabpanel", name="Your report")

    press(page, "Read a study", "link")
    expect(page.locator(".findings tbody tr").first).to_be_visible()
    calls = page.locator(".findings tbody tr").evaluate_all(
        "rows => rows.map(row => [row.cells[0].innerText.split(',')[0], row.cells[1].innerText])"
    )
    press(page, "Your report", "tab")
    for report, cause in NOTHING_TO_COMPARE.items():
        expect(result := compare(report)).to_contain_text(f"was compared: {cause}")
        expect(result).to_contain_text("Not compared")
        expect(result).not_to_contain_text(re.compile("conflict|agreement", re.IGNORECASE))

    settled = {name.lower(): call == "absent" for name, call in calls if call != "indeterminate"}

    def report(agrees):
        return " ".join(f"There is {'no ' * (no == agrees)}{n}." for n, no in settled.items())

    agreed = compare(report(True)).locator("p", has_text="in agreement").inner_text()
    assert set(agreed.strip(".").partition(": ")[2].split(", ")) == settled.keys()
    expect(result.locator(".conflict")).to_have_count(0)
    expect(compare(report(False)).locator(".conflict")).to_have_count(len(settled))


def test_a_refused_folder_changes_nothing_and_a_retry_gives_the_chosen_model(page, home):
    changed = own_model(home / "runs/changed/bundle")
    (changed / "seen.safetensors").write_bytes(b"A file that reading does not need.")
    sound = open_bundle(home / "runs/mine")
    write_bundle(home / "hollow", sound.manifest, sound.files() | {"classifier.tflite": b"x" * 99})
    press(page, "Models", "link")
    for folder, cause in {
        "runs/min": "runs/min holds no trained model",
        "runs/changed": "seen.safetensors is missing or changed",
        "hollow": "it cannot read the sample film",
    }.items():
        use_folder(page, folder)
        expect(page.get_by_role("status").filter(has_text=cause)).to_be_visible()
    page.keyboard.press("Enter")
    settle(page)
    expect(page.locator(".own")).to_have_count(0)
    use_folder(page, f' "{home}/runs/mine" ')
    expect(page.locator(".own")).to_have_text(re.compile(r"/runs/mine\s*$"))


def test_every_screen_says_whose_model_it_is_and_what_its_calls_are_worth(page):
    use_own_model(page)
    reader = page.locator(".readers_marks path")
    expect(reader).to_have_count(1)  # The shipped model's charts stay until these are drawn.
    expect(reader).to_have_attribute("aria-label", re.compile(r"0\.1;.*0\.75;"))
    expect(page.locator(".chance_marks")).to_have_count(3)
    press(page, "Many films", "link")
    expect(page.locator(".studies .found")).to_have_text(re.compile("mass.*possible nodule"))
    expect(page.locator(".own")).to_contain_text("runs/mine")
    press(page, "Read a study", "link")
    expect(page.locator(".answer")).to_contain_text(re.compile(r"Present Mass.*\s*Possible Nodule"))
    expect(page.locator(".own")).to_contain_text("runs/mine")
    # Wilson's 31 of 31 and 0 of 20 reach 0.890 and 0.161, and 0.890 / (0.890 + 0.161) is 0.85.
    expect(page.locator("tr", has_text="Effusion").locator("td").last).to_have_text(
        "100% (85 to 100)"
    )
    expect(page.locator("tr", has_text="Edema").locator("td").last).to_have_text("too few cases")
    press(page, "Draft", "tab")
    assert "own model" in download(page, "Download the whole reading")


def test_an_upload_over_the_limit_is_refused_before_it_is_sent(page, films):
    upload(page, ("a.png", png(films[0])))
    expect(rows(page)).to_have_text(["a.png"])
    methods = set()
    page.on("request", lambda request: methods.add(request.method))
    upload(page, *((f"{number}.png", b"x") for number in range(200)))
    expect(page.get_by_role("status").filter(has_text="not read: 200")).to_be_visible()
    expect(rows(page)).to_have_text(["a.png"])
    dropped = page.evaluate_handle(
        """() => { const files = new DataTransfer();
        for (let n = 0; n < 2000; n++) files.items.add(new File(["x"], `${n}.png`));
        return files }"""
    )
    page.get_by_test_id("stFileUploaderDropzone").dispatch_event("drop", {"dataTransfer": dropped})
    expect(page.get_by_role("status").filter(has_text="not read: 2000")).to_be_visible()
    assert "PUT" not in methods


def test_nothing_is_cut_off_on_a_tablet_or_a_phone(page, films):
    def check():
        for width in (768, 360):
            page.set_viewport_size({"width": width, "height": 900})
            page.wait_for_function(f"({CUT_OFF})().length == 0", polling=200)

    upload(page, ("a.png", png(films[0])), ("b.png", b"x"))
    expect(rows(page)).to_have_count(2)
    check()
    use_own_model(page)
    expect(page.locator(".chance_marks")).to_have_count(3)
    check()
    press(page, "Read a study", "link")
    expect_study(page, "a.png")
    assert page.locator(".answer").bounding_box()["y"] < page.locator(".film").bounding_box()["y"]
    for tab in ("Findings", "Draft", "With patient data"):
        press(page, tab, "tab")
        settle(page)
        check()
