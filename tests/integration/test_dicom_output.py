"""`kit.read --dicom`, checked by highdicom, dcmtk and dicom3tools."""

import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom import uid

from kit import NOT_A_DEVICE
from kit.datasets.inputs import Input
from kit.errors import KitError, SkippedImage
from kit.imaging.reader import read_film
from kit.integration.capture import draw_capture
from kit.integration.dicom_output import DicomWriter
from kit.integration.result import Result
from kit.read import read
from kit.serving.report import Facts, fixed_draft
from tests.conftest import ROOT
from tests.imaging.dicom_files import encoded
from tests.integration.films import (
    SECRETS,
    chest,
    errors_in,
    film,
    groups,
    needs,
    numbers,
    numbers_in,
    save,
    texts,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")  # Of the bad headers.

JOINED = ("PatientName", "PatientID", "IssuerOfPatientID", "AccessionNumber", "StudyInstanceUID")


@pytest.fixture(scope="module")
def study(reader):
    return reader.read([Input("film", content=encoded(film()))])


@pytest.fixture(scope="module")
def results_for(reader, study):
    """The results of a file with the usual pixels, which need not be read again."""

    def results(content, reading=study):
        instances = writer.instances(replace(reading, inputs=[Input("film", content=content)]))
        return [pydicom.dcmread(io.BytesIO(instance.content)) for instance in instances]

    writer = DicomWriter(reader)
    return results


def with_raw(source, **values):
    """Bytes that pydicom would not write."""
    source = pydicom.dcmread(io.BytesIO(encoded(source)))
    for keyword, value in values.items():
        tag, vr = pydicom.tag.Tag(keyword), pydicom.datadict.dictionary_VR(keyword)
        value += b" " * (len(value) % 2)
        source[tag] = pydicom.dataelem.RawDataElement(tag, vr, len(value), value, 0, False, True)
    source.save_as(buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_study_gets_a_capture_and_a_report_that_say_what_the_json_says(tmp_path):
    sources = [film(), film(number=2, pixels=chest(other=True)), film(number=3, ViewPosition="LL")]
    for at, source in enumerate(sources):
        save(tmp_path / f"in/{at}.dcm", source)
    save(tmp_path / "in/lateral_alone.dcm", film(study=2, ViewPosition="LL"))
    summary, lateral = read(tmp_path / "in", dicom=tmp_path / "out", models=["vit8"])
    assert "dicom" not in lateral
    assert set(map(Path, summary["dicom"])) == set((tmp_path / "out").iterdir())
    capture, report = map(pydicom.dcmread, summary["dicom"])

    more = {f"vit8: {label}": p for label, p in summary["vit8"]["probabilities"].items()}
    assert numbers(report) == numbers_in(
        summary | {"probabilities": summary["probabilities"] | more}
    )
    found = {
        name: group for name, group in groups(report).items() if name in summary["probabilities"]
    }
    calls = {name: g.get_qualitative_evaluations()[0].value.meaning for name, g in found.items()}
    stated = [name for name in summary["findings"] if name not in summary["possible"]]
    graded = stated, summary["possible"], summary["indeterminate"]
    for names, call in zip(graded, ("Present", "Possible", "Undetermined"), strict=True):
        assert [name for name in calls if calls[name] == call] == names != []
    assert [name for name, group in found.items() if group.finding_type] == stated
    effusion = found["effusion"].get_qualitative_evaluations()[0].name
    assert (effusion.value, effusion.scheme_designator) == ("60046008", "SCT")
    shown_on = {group.source_images[0].referenced_sop_instance_uid for group in found.values()}
    assert shown_on == {source.SOPInstanceUID for source in sources[:2]}
    for text in (summary["report"].replace("\n", "\r\n"), NOT_A_DEVICE, "CXR Kit ensemble\n0."):
        assert text in texts(report)

    evidence = report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    series = {source.SeriesInstanceUID for source in sources}
    assert {item.SeriesInstanceUID for item in evidence} == series
    assert len(series | {capture.SeriesInstanceUID, report.SeriesInstanceUID}) == 5
    assert len(capture.SourceImageSequence) == 2
    assert capture.ContentQualification == report.ContentQualification == "RESEARCH"


@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("ISO_IR 100", "Müller^Jörg"),
        ("ISO_IR 144", "Иванов^Пётр"),
        ("ISO_IR 192", "Nguyễn^Văn"),
        ("GB18030", "Wang^XiaoDong=王^小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
    ],
)
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_results_join_the_study_in_its_character_set(results_for, character_set, name, syntax):
    word, issuer = name.split("^")[-1], pydicom.Dataset()
    issuer.LocalNamespaceEntityID = word
    source = film(SpecificCharacterSet=character_set, PatientName=name, IssuerOfPatientID=word)
    source.IssuerOfAccessionNumberSequence, source.file_meta.TransferSyntaxUID = [issuer], syntax
    for result in results_for(encoded(source)):
        for keyword in (*JOINED, "SpecificCharacterSet", "IssuerOfAccessionNumberSequence"):
            assert result.get(keyword) == source.get(keyword)


def test_ids_that_break_the_rules_keep_their_bytes(results_for):
    odd = {
        "PatientName": b"M\xfcller^J.",
        "AccessionNumber": b"7" * 20,
        "StudyInstanceUID": b"../1.02x",
    }
    for result in results_for(with_raw(film(), **odd)):
        assert {keyword: result.get_item(keyword).value.strip() for keyword in odd} == odd


def bare():
    return film(**dict.fromkeys((*JOINED, "StudyDate", "SeriesInstanceUID", "SOPInstanceUID")))


def png():
    Image.fromarray(chest()).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


SLOPPY = {"StudyDate": b"2024.01.31", "StudyTime": b"10:30:00", "PatientSex": b"female"}
WRONG = {"PatientBirthDate": b"00000000", "StudyTime": b"noon", "PatientSex": b"U"}


@needs("dciodvfy", "dsrdump")
@pytest.mark.parametrize(
    "source",
    [
        lambda: encoded(film(SpecificCharacterSet="ISO_IR 192", PatientName="Nguyễn^Văn")),
        lambda: encoded(bare()),
        lambda: with_raw(film(), **SLOPPY),
        lambda: with_raw(film(), **WRONG, SeriesInstanceUID=b"1.02.x", SpecificCharacterSet=b""),
        png,
    ],
)
def test_the_validators_find_no_error_whatever_the_source_lacks(results_for, source, tmp_path):
    capture, report = results_for(source())
    assert capture.StudyInstanceUID == report.StudyInstanceUID and report.StudyInstanceUID.is_valid
    assert errors_in(capture, tmp_path / "c") == errors_in(report, tmp_path / "r") == []


def test_dates_times_and_sex_in_other_spellings_are_put_right(results_for):
    _, report = results_for(with_raw(film(), **SLOPPY))
    assert (report.StudyDate, report.StudyTime, report.PatientSex) == ("20240131", "103000", "F")


def test_a_models_own_labels_give_distinct_valid_codes(results_for, study):
    labels = ["épanchement", "結核", "a_very_long_label_one", "a_very_long_label_two"]
    own = [study.findings[0]._replace(label=label) for label in labels]
    _, report = results_for(encoded(film()), replace(study, additional_models={"report": own}))
    codes = [g.finding_type.value for name, g in groups(report).items() if ": " in name]
    assert len(set(codes)) == 4 and all(code.isascii() and len(code) <= 16 for code in codes)


def test_uids_follow_the_study_and_the_patient(results_for):
    def uids(**header):
        found = results_for(encoded(film(**header)))
        return {
            one for result in found for one in (result.SeriesInstanceUID, result.SOPInstanceUID)
        }

    assert uids() == uids() and len(uids() | uids(study=2) | uids(PatientID="other")) == 12


def test_the_capture_shows_the_film_with_square_pixels_and_passes_on_burned_in_text(reader, study):
    wide = np.repeat(chest(), 2, axis=1)
    source = film(pixels=wide, PixelSpacing=[0.2, 0.1], BurnedInAnnotation="YES")
    outcome = replace(study.films.outcomes[0], film=read_film(encoded(source)))
    reading = replace(study, films=replace(study.films, outcomes=[outcome]), faults=[])
    capture = pydicom.dcmread(io.BytesIO(DicomWriter(reader).instances(reading)[0].content))
    assert capture.BurnedInAnnotation == "YES"
    expected = np.asarray(Image.fromarray(chest()).resize((566, 600)), float)
    assert np.median(abs(capture.pixel_array[34:634, :566, 1] - expected)) < 3
    red, _, blue = capture.pixel_array[660:, :200].astype(int).T
    assert (red - blue).max() > 100  # The first heat map.


def test_the_capture_has_the_two_lines_of_the_reports_ratio(results_for):
    capture, report = results_for(encoded(film()))
    shown = capture.pixel_array[34:634, :600]
    heart, lungs = (
        (shown == colour).all(axis=-1).sum(axis=1).max()
        for colour in ((255, 220, 60), (120, 240, 130))
    )
    assert heart / lungs == pytest.approx(numbers(report)["ctr"], abs=0.02)


def test_an_updates_ratio_comes_with_its_own_cautions(study):
    measured = Result.of(study)
    unmeasured = measured.model_copy(update={"ctr": None, "ctr_cautions": ["No ratio."]})
    for update in (measured.after(unmeasured), unmeasured.after(measured)):
        assert (update.ctr, update.ctr_cautions) == (study.anatomy.ratio, study.anatomy.cautions)


def test_the_legend_grows_with_what_it_has_to_say(study):
    result = Result.of(study)
    long = result.model_copy(update={"cautions": [f"Caution {n}. " * 9 for n in range(20)]})
    assert len(draw_capture(study, long)) > len(draw_capture(study, result)) + 20 * 22


def test_results_are_never_read_as_films_and_a_rerun_changes_nothing(tmp_path):
    save(tmp_path / "film.dcm", film())
    (first,) = read(tmp_path, dicom=tmp_path, csv=tmp_path / "studies.csv")
    written = {path: Path(path).read_bytes() for path in first["dicom"]}
    assert read(tmp_path, dicom=tmp_path, csv=tmp_path / "studies.csv") == [first]
    assert {path: Path(path).read_bytes() for path in first["dicom"]} == written
    assert pd.read_csv(tmp_path / "studies.csv")["dicom"][0] == "|".join(written)
    table = (tmp_path / "studies.csv").read_text()
    assert not any(secret in table for secret in SECRETS)

    for at, path in enumerate(written):
        Path(path).rename(tmp_path / f"IM{at}")
    (again,) = read(tmp_path, dicom=tmp_path)
    assert [f["status"] for f in again["files"]][:2] == [
        "skipped: a result of this kit, not a film"
    ] * 2
    assert again | {"files": None} == first | {"files": None}

    Path(first["dicom"][0]).write_bytes(mine := encoded(film(study=2)))
    with pytest.raises(KitError, match="not a result of this command"):
        read(tmp_path / "film.dcm", dicom=tmp_path)
    assert Path(first["dicom"][0]).read_bytes() == mine


def test_a_capture_that_an_archive_rewrote_is_still_known(results_for):
    capture, _ = results_for(encoded(film()))
    capture.compress(uid.RLELossless)
    capture.update({"Manufacturer": "PACS", "SeriesDescription": "", "Modality": "CR"})
    capture.file_meta.ImplementationVersionName = "PACS"
    with pytest.raises(SkippedImage, match="a result of this kit"):
        read_film(encoded(capture))


def test_an_update_has_a_draft_that_agrees_with_its_calls(study):
    def result(present, draft):
        return Result(
            findings=[
                f._replace(call="present", grade="present", probability=0.9)
                if f.label == present
                else f._replace(call="absent", grade="absent", side="", probability=0.01)
                for f in study.findings
            ],
            draft=draft,
        )

    mass, edema, clear = result("mass", "A"), result("edema", "B"), result("", "C")
    assert clear.after(mass).draft == mass.after(clear).draft == "A"
    both = edema.after(mass)
    assert {f.label for f in both.findings[:2]} == {"mass", "edema"}
    assert both.draft == fixed_draft(Facts(both.findings)).text


def test_read_starts_without_the_dicom_and_service_libraries():
    code = "import sys, kit.read; print({'pydicom', 'pynetdicom', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"set()"
