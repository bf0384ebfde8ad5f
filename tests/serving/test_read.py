"""The gate, and the whole reading of a study, with the shipped models and the sample film."""

import json
import re
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import logit
from sklearn.datasets import load_sample_image

from benchmarks.gate import shares_read
from kit.datasets.loading import load_studies
from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.imaging.preprocess import resize
from kit.imaging.reader import read_film
from kit.imaging.sample import sample_film
from kit.predict import predict
from kit.read import read
from kit.serving import study
from kit.serving.bundle import open_bundle, write_bundle
from kit.serving.classifier import FURTHER_TARGETS, Classifier
from kit.serving.gate import ALLOWANCE, describe_films, shipped_gate, without_laterals
from kit.serving.manifest import WeightsSource
from kit.serving.registry import open_predictor
from tests.conftest import command
from tests.imaging.dicom_files import dicom

SECRETS = {"PatientName": "Quixote^Don", "PatientID": "ID4711", "AccessionNumber": "ACC0815"}


@pytest.fixture(scope="module")
def chest():
    return read_film(sample_film()).pixels


def document():
    page = np.full((800, 600), 255, np.uint8)
    for top in range(40, 760, 24):
        cv2.putText(page, f"Dear colleague, this is line {top}", (30, top), 0, 0.7, 0)
    return page


@pytest.fixture(scope="module")
def not_chests(chest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("others")
    pictures = {
        "photograph": load_sample_image("china.jpg"),
        "document": document(),
        "noise": np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8),
        "leg": read_film(sample_film().with_name("RG3_J2KI.dcm")).pixels,
        "sideways": np.rot90(chest),
        "upside_down": np.rot90(chest, 2),
        "negative": 255 - chest,
    }
    for name, pixels in pictures.items():
        Image.fromarray(pixels).save(folder / f"{name}.png", compress_level=1)
    return folder


@pytest.mark.parametrize("model", ["chexnet", "screen", "vit8", "vit14", "report", "quality"])
def test_shipped_models_refuse_what_is_not_an_upright_frontal_chest_film(model, not_chests):
    table = predict(model, [not_chests, sample_film()])
    assert table["status"][:7].str.startswith("refused: not an upright frontal chest film").all()
    assert table["status"][7] == "ok" and table.filter(regex="^p_")[:7].isna().all(axis=None)


def test_a_refused_study_has_a_reason_and_no_findings(not_chests):
    studies = {s["path"].split("/")[-1]: s for s in read(not_chests)}
    assert all(not s["findings"] and s["report"] is None for s in studies.values())
    assert "negative" in studies["negative.png"]["status"]
    assert "sideways" in studies["sideways.png"]["status"]


@pytest.mark.parametrize("model", ["chexnet", "screen"])
def test_the_gate_on_another_hospitals_films(model, real_data):
    read = shares_read(
        open_predictor(model), load_studies(real_data / "unifesp/parts.csv", ["split=test"])
    )
    assert read["frontal_chest"] >= 0.97 and read["lateral_chest"] <= 0.04 and read["other"] <= 0.01


def test_a_very_ill_chest_is_read_also_when_tilted(chest, tmp_path):
    for degrees in (4, 7, -7):
        Image.fromarray(chest).rotate(degrees).save(tmp_path / f"{degrees}.png", compress_level=1)
    assert (predict("chexnet", tmp_path)["status"] == "ok").all()


def test_a_border_or_a_marker_hardly_moves_the_probabilities(chest, tmp_path):
    marked = cv2.putText(chest.copy(), "L", (chest.shape[1] - 90, 80), 0, 1.6, 255, 4)
    for name, pixels in (("a", chest), ("b", np.pad(chest, 90)), ("c", marked)):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    plain, *others = predict("chexnet", tmp_path).filter(regex="^p_").to_numpy()
    assert all(np.abs(other - plain).mean() <= 0.01 for other in others)


@pytest.fixture(scope="module")
def archive(chest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    for name, uid, header in (
        ("Quixote_1", "1.2.3.1", {"ViewPosition": "PA", "PatientAge": "062Y"}),
        ("Quixote_2", "1.2.3.2", {"BurnedInAnnotation": "YES", "PatientAge": "003Y"}),
        ("Quixote_3", "1.2.3.1", {"ViewPosition": "LL"}),
    ):
        (folder / name).write_bytes(dicom(chest, StudyInstanceUID=uid, **SECRETS, **header))
    return folder


def test_the_command_groups_studies_and_leaks_no_identifier(archive, tmp_path):
    outputs = "--out", tmp_path / "pages", "--csv", tmp_path / "all.csv", "--json"
    result = command("read", archive, *outputs)
    assert result.returncode == 0, result.stderr
    assert "not validated and never called: fibrosis, hernia" in result.stderr.splitlines()[-1]
    assert "INFO" not in result.stderr
    adult, child = map(json.loads, result.stdout.splitlines())
    assert [file["status"] for file in adult["files"]] == ["ok", "skipped: lateral view"]
    assert (
        adult["view"] == "PA" and "mass" in adult["findings"] and "mass" in adult["report"].lower()
    )
    assert not adult["cautions"] and "outside the ages" in child["cautions"][0]
    pages = [open(one["page"], encoding="utf-8").read() for one in (adult, child)]  # noqa: SIM115
    assert "data:image" in pages[0] and "data:image" not in pages[1]
    assert set(re.findall(r'(?:src|href)="(.{5})', pages[0])) == {"data:"}
    for text in (*pages, adult["page"], result.stderr):
        assert not re.search(r"Quixote|ID4711|ACC0815|1\.2\.3\.", text)
    table = pd.read_csv(tmp_path / "all.csv")
    assert len(table) == 2 and {"view", "findings", "faults", "priority"} < set(table)
    assert "ID4711" not in (tmp_path / "all.csv").read_text() + result.stdout
    assert read(archive, ids=True)[0]["patient_id"] == "ID4711"


def test_it_agrees_with_predict_and_decodes_and_encodes_once(tmp_path, monkeypatch):
    decoded, encoded, look = [], [], Classifier.forward_main
    monkeypatch.setattr(study, "read_film", lambda *given: decoded.append(1) or read_film(*given))
    monkeypatch.setattr(
        Classifier, "forward_main", lambda m, x: encoded.append(m.manifest.system) or look(m, x)
    )
    (tmp_path / "report.txt").write_text("The heart is fine. Mr Quixote, ID 4711, has no mass.")
    (one,) = read(sample_film(), tmp_path / "report.txt", tmp_path, models=["vit8"])
    assert len(decoded) == 1 and sorted(encoded) == ["ensemble", "quality", "vit8"]
    assert one["disagreements"] == ["mass"] and one["disagreement_sentences"] == ["no mass"]
    page = re.sub('"data:[^"]*', "", Path(one["page"]).read_text(encoding="utf-8"))
    assert "“no mass”" in page and not re.search("(?i)quixote|4711", page)
    assert re.search(r"COVID-19 [^<]*\(not validated\)", page)
    assert set(one["vit8"]["not_assessed"]) == set(Classifier("vit8").not_validated) != set()
    assert set(one["fusion_not_assessed"]) < set(one["fusion"])
    for model, scores in (("ensemble", one), ("vit8", one["vit8"])):
        row = predict(model, sample_film()).iloc[0]
        assert {name: row[f"p_{name}"] for name in scores["probabilities"]} == scores[
            "probabilities"
        ]
    assert one["report"] == predict("report", sample_film())["report"][0]


def test_one_report_is_not_spread_over_several_studies(archive, tmp_path):
    (tmp_path / "report.txt").write_text("No mass.")
    with pytest.raises(KitError, match="one report, and there are 2 studies"):
        read(archive, tmp_path / "report.txt")
    (tmp_path / "reports.csv").write_text(f"path,report\n{archive}/Quixote_2,No mass.\n")
    assert [s.get("disagreements") for s in read(archive, tmp_path / "reports.csv")] == [
        None,
        ["mass"],
    ]


@pytest.mark.parametrize("model", ["ensemble", "vit14", "report", "fusion"])
def test_predict_gives_the_cautions_of_read(model, chest, tmp_path):
    cases = {
        "adult": (dicom(chest, PatientAge="040Y", BodyPartExamined="THORAX"), ""),
        "baby": (dicom(chest, PatientAge="009M"), "outside the ages"),
        "zero": (dicom(chest, PatientAge="000Y"), "unknown or an infant"),
        "knee": (dicom(chest, BodyPartExamined="KNEE"), "KNEE"),
        "small": (dicom(resize(chest, 100, 100)), "100 x 100"),
        "usual": (dicom(resize(chest, 224, 224)), ""),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    (table := tmp_path / "t.csv").write_text("path,report\n" + ",\n".join([*cases, ""]))
    cautions = predict(model, table)["cautions"].tolist()
    for found, (_, expected) in zip(cautions, cases.values(), strict=True):
        assert expected in found and bool(expected) == bool(found)
    if model == "ensemble":
        assert cautions == ["|".join(study["cautions"]) for study in read(table)]


def changed(model, folder, points=None, graph_ends=b"", **changes):
    """A copy of a shipped model. With `graph_ends` it has no gate, and is another model."""
    bundle = open_bundle(model)
    files = bundle.files()
    if graph_ends:
        files = {"classifier.tflite": files["classifier.tflite"] + graph_ends}
    if "details" in changes:
        changes["details"] |= {FURTHER_TARGETS: bundle.manifest.details[FURTHER_TARGETS]}
    changes["operating_points"] = [
        point.model_copy(update=(points or {}).get(point.label, {}))
        for point in bundle.manifest.operating_points
    ]
    return write_bundle(folder, bundle.manifest.model_copy(update=changes), files).folder


def test_a_model_refuses_other_pictures_only_if_it_learned_from_chests(not_chests, tmp_path):
    others = sorted(map(str, not_chests.iterdir()))
    for name, paths, status in (("a", [str(sample_film())], "refused"), ("b", others, "ok")):
        model = changed("chexnet", tmp_path / name, None, b"\0", details=describe_films(paths))
        assert predict(model, others)["status"].str.startswith(status).all()
        assert all(study["status"].startswith(status) for study in read(others, models=model))
        assert predict(model, sample_film())["status"][0] == "ok"


def test_an_allowance_lets_a_film_through_with_a_caution(chest, tmp_path):
    Image.fromarray(np.rot90(chest)).save(film := tmp_path / "turned.png", compress_level=1)
    excess = shipped_gate().excess(read_film(film))[0]
    for name, more, status in (("a", 0.1, "ok"), ("b", -0.1, "refused")):
        model = changed("chexnet", tmp_path / name, None, b"\0", details={ALLOWANCE: excess + more})
        row = predict(model, film).iloc[0]
        assert row["status"].startswith(status)
        assert ("may not be an upright" in row["cautions"]) == (status == "ok")


def test_unmarked_laterals_are_found(real_data):
    paths = sorted(map(str, (real_data / "openi/images").iterdir()))
    table = pd.DataFrame({"path": [*paths, "gone.png"], "may_be_lateral": True})
    table.loc[1, "may_be_lateral"] = False  # A lateral, which is taken on trust.
    found = without_laterals(Studies.of(table, table[[]]))
    assert found.table["view"].eq("LATERAL").tolist() == found.table["left_out"].ne("").tolist()
    assert np.flatnonzero(found.table["left_out"] == "lateral view").tolist() == [4, 7, 13, 16, 18]


def test_a_recalibrated_copy_of_a_shipped_model_keeps_the_gate(not_chests, tmp_path):
    bundle = open_bundle("vit8")
    copy = write_bundle(tmp_path / "m", bundle.manifest, bundle.files() | {"more.json": b"{}"})
    assert predict(copy.folder, not_chests / "noise.png")["status"][0].startswith("refused")


def test_fusion_follows_a_recalibrated_chexnet(tmp_path):
    (table := tmp_path / "t.csv").write_text(f"path,report\n{sample_film()},No mass. No nodule.\n")
    mass = next(p for p in open_bundle("chexnet").manifest.operating_points if p.label == "mass")
    points = {"mass": {"bias": mass.bias - 8}, "nodule": {"present_above": 0.999}}
    site = changed("chexnet", tmp_path / "site", points | {"edema": {"validated": False}})
    usual, moved = (predict("fusion", table, encoder=e).iloc[0] for e in ("chexnet", site))
    assert set(usual["disagreements"].split("|")) == {"mass", "nodule"}
    assert moved["disagreements"] == "" and moved["p_nodule"] == usual["p_nodule"]
    assert logit(moved["p_mass"]) == pytest.approx(logit(usual["p_mass"]) - 8, abs=1e-3)
    (study,) = read(table, models=[site])
    assert study["disagreements"] == [] and "edema" in study["fusion_not_assessed"]
    assert study["fusion"]["mass"] == pytest.approx(moved["p_mass"], abs=1e-6)


def test_a_report_is_compared_with_every_frontal_film(real_data, tmp_path):
    films = predict("chexnet", sorted((real_data / "tb_sakha").rglob("*.jpg"))[:20])
    clear = films["path"][films["p_mass"].idxmin()]

    def flags(report, *paths):
        rows = "".join(f"{path},1,{report}\n" for path in paths)
        (tmp_path / "t.csv").write_text(f"path,study_id,report\n{rows}")
        return read(tmp_path / "t.csv")[0]["disagreements"]

    assert (flags("No mass.", clear), flags("No mass.", clear, sample_film())) == ([], ["mass"])
    assert (flags("A mass.", clear), flags("A mass.", clear, sample_film())) == (["mass"], [])


def test_own_models_add_their_labels_beside_the_findings(tmp_path, monkeypatch):
    forward, renamed = Classifier.forward_main, {"mass": {"label": "tuberculosis"}}

    def without_maps(model, image):
        outputs = forward(model, image)
        is_custom = model.manifest.system == "custom"
        return (
            {n: outputs[n] for n in ("logits", "further_logits", "features")}
            if is_custom
            else outputs
        )

    monkeypatch.setattr(Classifier, "forward_main", without_maps)
    models = [
        changed("chexnet", tmp_path / name, renamed, b"\0", system=system)
        for name, system in (("tb/bundle", "chexnet"), ("a/m", "custom"), ("b/m", "custom"))
    ]
    (usual,), table = read(sample_film()), tmp_path / "all.csv"
    mass = predict("chexnet", sample_film())["p_mass"][0]
    (study,) = read(sample_film(), out=tmp_path, csv=table, models=models)
    assert {name: study[name] for name in usual} == usual
    for name in ("chexnet_tb", "custom_m", "custom_m_2"):
        assert "tuberculosis" in study[name]["findings"]
        assert pd.read_csv(table)[f"{name}_p_tuberculosis"][0] == mass
    assert "custom" in read(sample_film(), csv=table, models=models[1])[0]
    with pytest.raises(KitError, match="no heat maps"):
        predict(models[1], sample_film(), tmp_path / "o.csv", heat_maps=tmp_path / "maps")


def test_a_folder_named_as_a_shipped_model_is_never_mistaken_for_it(tmp_path, monkeypatch):
    usual = read(sample_film())
    for name, label in (("chexnet", "mass"), ("ensemble", "mass"), ("quality", "little_headroom")):
        changed(name, tmp_path / name / "bundle", {label: {"bias": -50.0}})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KitError, match=r"\./chexnet.*shipped:chexnet"):
        predict("chexnet", sample_film())
    mine, ours = (predict(m, sample_film())["p_mass"][0] for m in ("./chexnet", "shipped:ensemble"))
    assert mine < 0.01 and ours == usual[0]["probabilities"]["mass"]
    assert read(sample_film()) == usual
    assert predict("report", sample_film())["report"][0] == usual[0]["report"]


def test_a_model_without_ages_takes_those_of_the_one_it_started_from(chest, tmp_path):
    (film := tmp_path / "child").write_bytes(dicom(chest, PatientAge="004Y"))
    weights = open_bundle("chexnet").manifest.checksums["weights.safetensors"]
    for checksum, expected in ((weights, True), ("another", False)):
        origin = WeightsSource(kind="bundle", name="chexnet", sha256=checksum)
        model = changed("chexnet", tmp_path / checksum, details={}, origin=origin)
        assert ("outside the ages" in predict(model, film)["cautions"][0]) == expected


def test_the_index_links_the_pages_and_names_files_only_on_request(tmp_path):
    film, out = tmp_path / "<i>Quixote.dcm", tmp_path / "pages"
    film.write_bytes(sample_film().read_bytes())
    (tmp_path / "empty.png").touch()
    _, one = read([tmp_path / "empty.png", film], out=out)
    index = (out / "index.html").read_text("utf-8")
    assert f'<a href="{Path(one["page"]).name}">Study 2</a>' in index
    assert index.index("Study 2") < index.index("refused: ") and "Quixote" not in index
    read(film, out=out, ids=True)
    assert "&lt;i&gt;Quixote" in (out / "index.html").read_text("utf-8")
    (out / "index.html").write_text("mine")
    with pytest.raises(KitError, match="exists"):
        read(film, out=out)
