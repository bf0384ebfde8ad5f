"""`--gpu`, with LiteRT's CPU accelerator standing in for the GPU."""

import numpy as np
import pytest
from ai_edge_litert import compiled_model as litert

from kit.errors import KitError
from kit.imaging.sample import sample_film
from kit.predict import predict
from kit.serving import gpu


@pytest.fixture
def asked_for(monkeypatch):
    asked, options = [], litert.Options

    def on_cpu(accelerators, **_):
        asked.append(accelerators)
        return options(litert.HardwareAccelerator.CPU)

    monkeypatch.setattr(litert, "Options", on_cpu)
    return asked


def test_the_accelerator_is_only_used_when_asked_and_gives_the_same_rows(asked_for):
    expected = predict("chexnet", sample_film()).filter(like="p_")
    assert not asked_for
    found = predict("chexnet", sample_film(), gpu=True).filter(like="p_")
    assert asked_for and all(litert.HardwareAccelerator.GPU in each for each in asked_for)
    np.testing.assert_allclose(found, expected, atol=1e-3, equal_nan=False)


@pytest.mark.parametrize("factor", [0.5, np.nan])
def test_a_driver_that_computes_wrongly_is_refused(asked_for, monkeypatch, tmp_path, factor):
    read = gpu._read
    monkeypatch.setattr(gpu, "_read", lambda *arguments: factor * read(*arguments))
    with pytest.raises(KitError, match="differ from the CPU's"):
        predict("chexnet", sample_film(), tmp_path / "out.csv", gpu=True)
    assert not (tmp_path / "out.csv").exists()
