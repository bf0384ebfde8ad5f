import tomllib

import pytest
from streamlit.testing.v1 import AppTest

from kit.imaging.sample import sample_film
from kit.predict import predict
from tests.conftest import ROOT, phantom
from tests.dicom_files import dicom


@pytest.fixture
def app():
    return AppTest.from_file(str(ROOT / "apps/demo.py"), default_timeout=60).run()


def assert_shows(app, model, file):
    assert not app.exception
    shown = app.dataframe[0].value["Probability"].add_prefix("p_").to_dict()
    expected = predict(model, file).filter(like="p_").iloc[0].to_dict()
    assert shown == pytest.approx(expected, abs=1e-5)


def test_it_opens_on_the_sample_film_and_never_says_normal(app):
    assert_shows(app, "vit8", sample_film())
    assert "none of the other seven" in app.dataframe[0].value["Label"].tolist()
    assert_shows(app.radio[0].set_value("chexnet").run(), "chexnet", sample_film())


def test_an_upload_is_read_and_a_broken_one_explained(app, tmp_path):
    (tmp_path / "film").write_bytes(content := dicom(phantom()))
    app.file_uploader[0].set_value(("film", content, "application/dicom")).run()
    assert_shows(app, "vit8", tmp_path / "film")
    app.file_uploader[0].set_value(("film", content[:999], "application/dicom")).run()
    assert "truncated" in app.error[0].value and not app.dataframe


def test_it_listens_on_localhost_and_sends_no_statistics():
    config = tomllib.loads((ROOT / "apps/.streamlit/config.toml").read_text())
    assert config["server"]["address"] == "localhost"
    assert config["browser"]["gatherUsageStats"] is False
