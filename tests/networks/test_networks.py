"""Our networks against what the reference libraries computed (see `reference/record.py`)."""

import json
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import safetensors.numpy

from kit.errors import KitError
from kit.models import build_model
from kit.networks import hub, vit
from kit.networks.backbones import BACKBONES, EncoderOptions, build_encoder
from kit.networks.layers import IMAGENET_MEAN, IMAGENET_STD
from tests.reference.inputs import VGG_DEPTHS, grey_image, vgg_tensors

REFERENCE = Path(__file__).parents[1] / "reference"
EXPECTED = safetensors.numpy.load_file(REFERENCE / "outputs.safetensors")


def outputs(name, folder, size):
    encoder = build_encoder(name, EncoderOptions(size))
    BACKBONES[name].load(encoder.model(), folder)
    return keras.Model(encoder.image, [encoder.features, encoder.feature_map])(grey_image(size))


def downloaded(name):
    try:
        return hub.fetch(BACKBONES[name].weights)
    except KitError:
        pytest.skip("the weights cannot be downloaded")


@pytest.mark.parametrize(
    "name",
    [
        "vit_b16",
        "dinov2_s",
        "densenet121",
        "densenet121_bn",
        "resnet18",
        "resnet50",
        "inception_v3",
    ],
)
def test_pretrained_weights_give_the_reference_outputs(name):
    features, grid = outputs(name, downloaded(name), 224)
    np.testing.assert_allclose(features, EXPECTED[name.removesuffix("_bn")], atol=1e-4)
    if f"{name}.attention" in EXPECTED:
        np.testing.assert_allclose(np.ravel(grid), EXPECTED[f"{name}.attention"][0], atol=1e-5)


def test_resnet14_is_resnet18_without_its_last_stage():
    whole = build_encoder("resnet18", EncoderOptions(64))
    BACKBONES["resnet18"].load(whole.model(), downloaded("resnet18"))
    expected = keras.Model(whole.image, whole.blocks[-2])(grey_image(64))
    np.testing.assert_allclose(outputs("resnet14", downloaded("resnet14"), 64)[1], expected)


def test_another_vits_weights_name_the_backbone_that_fits():
    with pytest.raises(KitError, match="--set backbone=dinov2_s"):
        outputs("tiny_vit", downloaded("dinov2_s"), 32)


@pytest.mark.parametrize("name", VGG_DEPTHS)
def test_vgg_checkpoints_give_the_reference_outputs(name, tmp_path):
    (tmp_path / hub.CONFIG_FILE).write_text(
        json.dumps({"architecture": name, "pretrained_cfg": {}})
    )
    safetensors.numpy.save_file(vgg_tensors(name), tmp_path / hub.WEIGHTS_FILE)
    np.testing.assert_allclose(outputs(name, tmp_path, 64)[0], EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize(("name", "size"), [("vit", 16), ("dinov2", 24), ("clip", 16)])
def test_one_vit_gives_every_token_of_each_family(name, size):
    folder = REFERENCE / f"small_{name}"
    config = hub.read_config(folder)
    spec, image = vit.read_spec(config), keras.Input((size, size, 3))
    tokens = vit.embed(image, spec)
    for index in range(spec.depth):
        tokens, _ = vit.block(spec, index)(tokens)
    model = keras.Model(image, vit.final_norm(spec)(tokens))
    vit.load_tensors(model, config, hub.read_tensors(folder))
    ours = model(grey_image(size).repeat(3, axis=-1))
    np.testing.assert_allclose(ours, EXPECTED[f"small_{name}"], atol=1e-4)


def test_the_paper_preset_has_the_papers_parameter_counts():
    model = build_model("vit8", "paper", {"weights": "random"})
    head = [layer for layer in model.layers if layer.name.startswith("head")]
    assert sum(np.prod(weight.shape) for weight in model.non_trainable_weights) == 742_656
    assert sum(layer.count_params() for layer in head) == 527_112
    assert model.count_params() == 85_798_656 + 527_112


def test_weights_that_cannot_be_had_are_an_error():
    with pytest.raises(KitError, match="weights=not an/id is no bundle, checkpoint folder or"):
        build_model("vit8", "tiny", {"weights": "not an/id"})
    with pytest.raises(KitError, match="but the backbone is"):
        build_model("vit8", "tiny", {"weights": str(REFERENCE / "small_vit")})


def test_chexnet_keras_weights_give_keras_own_outputs(tmp_path):
    keras.utils.set_random_seed(0)
    original = keras.applications.DenseNet121(
        weights=None, input_shape=(64, 64, 3), classes=14, classifier_activation="sigmoid"
    )
    random = np.random.default_rng(0)
    with h5py.File(tmp_path / "chexnet.h5", "w") as file:
        # Keras 2 wrote `conv1/conv` for the first layers, which HDF5 stores as nested groups.
        names = {layer.name.replace("conv1_", "conv1/"): layer for layer in original.layers}
        file.attrs["layer_names"] = np.array(list(names), "S")
        for name, layer in names.items():
            if isinstance(layer, keras.layers.BatchNormalization):
                shape = (4, *layer.gamma.shape)
                layer.set_weights(list(random.uniform(-0.2, 0.2, shape) + np.c_[[1.2, 0, 0, 1]]))
            weights = {f"{name}/{weight.name}:0": weight.numpy() for weight in layer.weights}
            file.require_group(name).update(weights)
            file[name].attrs["weight_names"] = np.array(list(weights), "S")
    ours = build_model("chexnet", "import", {"weights": str(tmp_path / "chexnet.h5"), "size": 64})
    grey = grey_image(64)
    expected = np.array(original((grey / 2 + 0.5 - IMAGENET_MEAN) / IMAGENET_STD))
    assert expected.std() > 0.02
    np.testing.assert_allclose(ours(grey), expected, atol=1e-4)
