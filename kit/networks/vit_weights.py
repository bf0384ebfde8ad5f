"""Reads ViT, DINOv2 and CLIP checkpoints in the transformers library's format."""

from collections.abc import Mapping
from typing import Any

import cv2
import keras
import numpy as np

from kit.errors import KitError
from kit.networks.vit import EncoderBlock, VitSpec

_SHARED = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    "final_norm": "layernorm",
    "block": "encoder.layer",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "projection": "attention.output.dense",
}
CLIP_BLOCKS = {  # The same in its image and its text encoder.
    "block": "encoder.layers",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "projection": "self_attn.out_proj",
    "attention_norm": "layer_norm1",
    "mlp_norm": "layer_norm2",
    "expand": "mlp.fc1",
    "contract": "mlp.fc2",
}
# Our names for the parts → each family's.
_NAMES = {
    "vit": _SHARED
    | {
        "attention_norm": "layernorm_before",
        "mlp_norm": "layernorm_after",
        "expand": "intermediate.dense",
        "contract": "output.dense",
    },
    "dinov2": _SHARED
    | {"attention_norm": "norm1", "mlp_norm": "norm2", "expand": "mlp.fc1", "contract": "mlp.fc2"},
    "clip_vision_model": {
        "patches": "embeddings.patch_embedding",
        "class_token": "embeddings.class_embedding",
        "positions": "embeddings.position_embedding.weight",
        "embedding_norm": "pre_layrnorm",
        "final_norm": "post_layernorm",
        **CLIP_BLOCKS,
    },
}
_BLOCK_PARTS = (
    "attention_norm", "query", "key", "value", "projection", "mlp_norm", "expand", "contract",
)  # fmt: skip


def read_spec(config: Mapping[str, Any]) -> VitSpec:
    config = config.get("vision_config", config)
    family, width = _family(config), config["hidden_size"]
    return VitSpec(
        width=width,
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        mlp_width=config.get("intermediate_size") or width * config["mlp_ratio"],
        patch=config["patch_size"],
        epsilon=config["layer_norm_eps"],
        activation=config["hidden_act"],
        layer_scale=family == "dinov2",
        normalise_embedding=family == "clip_vision_model",
    )


def load_tensors(
    model: keras.Model, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> None:
    """Set the weights of a model made of `kit.networks.vit` parts, at any size and stride."""
    names = _NAMES[_family(config.get("vision_config", config))]
    tensors = {
        name.removeprefix("vit.").removeprefix("vision_model."): tensor
        for name, tensor in tensors.items()
    }

    def load(layer: keras.Layer, name: str) -> None:
        weight = tensors[f"{name}.weight"]
        bias = tensors.get(f"{name}.bias", np.zeros(len(weight)))
        layer.set_weights([weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, bias])

    for layer in model.layers:
        if layer.name in names:
            load(layer, names[layer.name])
        elif isinstance(layer, EncoderBlock):
            prefix = f"{names['block']}.{layer.name.removeprefix('block')}"
            for part in _BLOCK_PARTS:
                load(getattr(layer, part), f"{prefix}.{names[part]}")
            if layer.layer_scale:
                layer.attention_scale.assign(tensors[f"{prefix}.layer_scale1.lambda1"])
                layer.mlp_scale.assign(tensors[f"{prefix}.layer_scale2.lambda1"])
    embedding = model.get_layer("tokens")
    _, count, width = embedding.positions.shape
    embedding.class_token.assign(tensors[names["class_token"]].reshape(1, 1, width))
    positions = tensors[names["positions"]].reshape(-1, width)
    embedding.positions.assign(_resize_positions(positions, count)[None])


def _family(config: Mapping[str, Any]) -> str:
    family = config.get("model_type")
    if family not in _NAMES:
        raise KitError(f"these weights are of type {family!r}; a ViT loads {', '.join(_NAMES)}")
    return family


def _resize_positions(positions: np.ndarray, count: int) -> np.ndarray:
    old, new = (round((n - 1) ** 0.5) for n in (len(positions), count))
    planes = positions[1:].T.reshape(-1, old, old).astype(np.float64)
    resized = [cv2.resize(plane, (new, new), interpolation=cv2.INTER_CUBIC) for plane in planes]
    return np.concatenate([positions[:1], np.reshape(resized, (len(planes), -1)).T])
