"""quality's network: patches against triplets, and the paper's two ablations of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

from kit.datasets.studies import Studies
from kit.errors import KitError
from kit.networks import hub
from kit.networks.backbones import EncoderOptions, build_encoder
from kit.networks.contrast import Contrast, EncodedSentences, StoredVectors
from kit.networks.layers import Tensor
from kit.simulation.posture import WARPS
from kit.systems.quality.settings import QualitySettings
from kit.text.pieces import padded
from kit.training import findings
from kit.training.findings import scores_layer
from kit.training.network import LAST_LAYER, Network, Objective
from kit.training.stage import HEAD
from kit.training.text_model import TextModel

IMAGE_PROJECTION, TEXT_PROJECTION = f"{HEAD}_image_projection", f"{HEAD}_text_projection"
TRIPLETS = f"{HEAD}_triplets"

Triplets = Callable[[Tensor], Tensor]  # Any tensor of the network → the projected text vectors.


@dataclass(frozen=True)
class FaultNetwork(Network):
    """In training it may also tell how far, and to which side, the simulator warped a film."""

    amounts: Tensor = None

    def model(
        self, start: Tensor | None = None, outputs: Sequence[str] = ("logits", "maps")
    ) -> keras.Model:
        tensors = {"logits": self.logits, "maps": self.maps, "amounts": self.amounts}
        start = self.encoder.image if start is None else start
        return keras.Model(start, {name: tensors[name] for name in outputs})


def build_network(
    settings: QualitySettings, fault_count: int, triplets: Triplets | None = None
) -> Network:
    """Without `triplets` it is the served form, which stores the text vectors."""
    if settings.patch_dropout:
        raise KitError("quality compares every patch with the text: patch_dropout must be 0")
    options = EncoderOptions(settings.size, settings.trained_blocks, patch_tokens=True)
    encoder = build_encoder(settings.backbone, options)
    dropout = layers.Dropout(settings.dropout)
    grid, whole = dropout(encoder.grid), dropout(encoder.features)
    amounts = scores_layer(len(WARPS), f"{HEAD}_amounts", start=0)(whole)
    if settings.contrast_with == "none":
        scores = scores_layer(fault_count, LAST_LAYER)
        return FaultNetwork(encoder, scores(whole), scores(grid), False, amounts=amounts)
    stored = StoredVectors(2 * fault_count, settings.projection, name=TRIPLETS, dtype="float32")
    sentences = (triplets or stored)(grid)
    project = _projection(settings, IMAGE_PROJECTION)
    contrast = Contrast(settings.pooling_sharpness, name=f"{HEAD}_contrast", dtype="float32")
    logits, maps = contrast(project(grid), sentences)
    if settings.contrast_with == "global":
        logits, _ = contrast(project(layers.Reshape((1, 1, -1))(whole)), sentences)
    return FaultNetwork(encoder, logits, maps, False, amounts=amounts)


def build_objective(settings: QualitySettings, studies: Studies, network: Network) -> Objective:
    plain = findings.build_objective(settings, studies, network)
    if not settings.amount_weight or "amounts" not in studies.table:
        return plain
    unknown = [np.nan] * len(WARPS)
    amounts = np.array([film or unknown for film in studies.table["amounts"]], np.float32)
    return replace(
        plain,
        losses={**plain.losses, "amounts": partial(_amount_loss, settings.amount_weight)},
        targets=lambda row, warp: plain.targets(row, warp) | {"amounts": amounts[row]},
    )


def _amount_loss(weight: float, truth: Tensor, told: Tensor) -> Tensor:
    return weight * keras.losses.huber(ops.where(ops.isnan(truth), told, truth), told)


def text_tower(settings: QualitySettings, text: TextModel, sentences: Sequence[str]) -> Triplets:
    """CLIP's vector for a sentence is its end token's; BERT's is the mean of its pieces'."""
    sequences = [text.pieces.windows(sentence)[0] for sentence in sentences]
    pooling = [
        np.eye(len(ids))[-1] if text.spec.clip else np.full(len(ids), 1 / len(ids))
        for ids in sequences
    ]
    if settings.train_text:
        ids, shares = (
            padded(rows, dtype)[:, : text.spec.positions]
            for rows, dtype in ((sequences, "int32"), (pooling, "float32"))
        )
        encode = EncodedSentences(text.layer(), ids, shares, name="sentences", dtype="float32")
    else:
        pairs = zip(pooling, text.vectors(sequences), strict=True)
        vectors = np.array([shares @ pieces for shares, pieces in pairs])
        if not text.spec.clip:  # BERT's sentence vectors are much alike; their differences count.
            vectors = (vectors - vectors.mean(axis=0)) / vectors.std(axis=0).mean()
        encode = StoredVectors(*vectors.shape, name="sentences", dtype="float32")
        encode.trainable = False
        encode.set_weights([vectors])
    project = _projection(settings, TEXT_PROJECTION)
    return lambda tensor: project(encode(tensor))


def load_clip_projections(network: Network, image_folder: Path, text_folder: Path) -> None:
    """Where a whole CLIP checkpoint gives both encoders, its projections align them already."""
    if image_folder != text_folder:
        return
    tensors, model = hub.read_tensors(image_folder), network.model()
    for ours, theirs in ((IMAGE_PROJECTION, "visual"), (TEXT_PROJECTION, "text")):
        kernel, layer = tensors[f"{theirs}_projection.weight"].T, model.get_layer(ours)
        if kernel.shape[1] != layer.units:
            raise KitError(f"these CLIP weights need --set projection={kernel.shape[1]}")
        layer.set_weights([kernel])


def store_triplets(trained: Network, served: Network) -> None:
    """Give the served form the text vectors that training ended with."""
    model = trained.model()
    nothing = np.zeros(1, np.float32)
    vectors = model.get_layer(TEXT_PROJECTION)(model.get_layer("sentences")(nothing))
    served.model().get_layer(TRIPLETS).set_weights([ops.convert_to_numpy(vectors)])


def _projection(settings: QualitySettings, name: str) -> keras.Layer:
    return layers.Dense(settings.projection, use_bias=False, name=name, dtype="float32")
