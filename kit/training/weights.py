"""Where a network's weights start from, and how bundles and checkpoints store them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import safetensors.numpy

from kit.errors import KitError
from kit.files import replacing, sha256
from kit.labels import FINDINGS
from kit.networks import densenet, hub
from kit.networks.backbones import find_backbone
from kit.networks.layers import named_weights
from kit.serving.bundle import MAIN_GRAPH, WEIGHTS_FILE, Bundle, find_bundle_folder, open_bundle
from kit.serving.manifest import WeightsSource
from kit.training.network import LAST_LAYER, PATIENT, Network
from kit.training.run_folder import MAKE_ROOM
from kit.training.settings import Settings
from kit.training.stage import HEAD

RANDOM = "random"


class Start(NamedTuple):
    """What the `weights` setting names."""

    origin: WeightsSource
    path: Path | None = None

    @property
    def bundles(self) -> list[Bundle]:
        return [open_bundle(self.path)] if self.path and self.origin.kind == "bundle" else []


def locate_start(settings: Settings) -> Start:
    """Downloads the weights if need be."""
    source = settings.weights or find_backbone(settings.backbone).weights
    if source == RANDOM:
        return Start(WeightsSource(kind="random"))
    if source.lower().endswith((".h5", ".hdf5")):
        if not Path(source).is_file():
            raise KitError(f"no such weights file: {source}")
        return Start(WeightsSource(kind="chexnet_h5", sha256=sha256(Path(source))), Path(source))
    if folder := find_bundle_folder(source):
        parent = open_bundle(folder)
        return Start(bundle_origin(parent, _stored_weights(parent).name), folder)
    folder = hub.fetch(source)
    return Start(checkpoint_origin(source, folder), folder)


def pretrained(
    stack_layers: Callable[[Any, int], Network],
    settings: Settings,
    labels: Sequence[str],
    start: Start | None = None,
) -> Network:
    """A system's network, with its starting weights and its frozen layers."""
    network = stack_layers(settings, len(labels))
    load_start(network, settings.backbone, labels, start or locate_start(settings))
    network.freeze(settings.trained_blocks)
    return network


def checkpoint_origin(source: str, folder: Path) -> WeightsSource:
    checksum = hub.weights_checksum(folder)
    if Path(source).is_dir():
        return WeightsSource(kind="folder", sha256=checksum)
    return WeightsSource(kind="hub", name=source, sha256=checksum)


def bundle_origin(bundle: Bundle, file: str) -> WeightsSource:
    manifest = bundle.manifest
    behind = (
        source for origin in (manifest.origin, *manifest.teachers) for source in origin.sources
    )
    sources = sorted({*behind, *(source.name for source in manifest.sources)})
    return WeightsSource(
        kind="bundle", name=manifest.system, sha256=manifest.checksums[file], sources=sources
    )


def graph_origin(bundle: Bundle) -> WeightsSource:
    """Of a classifier that is used as it is served."""
    return bundle_origin(bundle, bundle.manifest.graphs[MAIN_GRAPH].file)


def load_start(network: Network, backbone: str, labels: Sequence[str], start: Start) -> None:
    origin, path = start
    if path is None:
        return
    if origin.kind == "chexnet_h5":
        if backbone != "densenet121":
            raise KitError(f"CheXNet-Keras weights need backbone=densenet121, not {backbone}")
        _copy_last_layer(
            network, labels, FINDINGS, densenet.load_chexnet_h5(network.encoder.model(), path)
        )
    elif origin.kind == "bundle":
        _start_from_bundle(network, backbone, labels, open_bundle(path))
    else:
        find_backbone(backbone).load(network.encoder.model(), path)


def to_store(model: keras.Model, without_frozen: bool = False) -> bytes:
    """A bundle's weights file. Frozen layers can be left out if a download brings them back."""
    weights = named_weights(model)
    trained = {name.split("/")[0] for name, weight in weights.items() if weight.trainable}
    names = [name for name in weights if not without_frozen or name.split("/")[0] in trained]
    return safetensors.numpy.save({name: weights[name].numpy() for name in names})


def read_stored(bundle: Bundle) -> dict[str, np.ndarray]:
    return safetensors.numpy.load_file(_stored_weights(bundle))


def restore(network: Network, bundle: Bundle) -> None:
    """Give a network of the bundle's own architecture the bundle's weights."""
    stored = read_stored(bundle)
    assign(network.model(), stored, _restore_frozen(network, bundle, stored))


def values_of(model: keras.Model) -> dict[str, np.ndarray]:
    return {name: weight.numpy() for name, weight in named_weights(model).items()}


def assign(
    model: keras.Model, values: Mapping[str, np.ndarray], optional: Collection[str] = ()
) -> None:
    """`values` must have every weight of `model`, but for the `optional` ones."""
    for name, weight in named_weights(model).items():
        if name in values and tuple(values[name].shape) == tuple(weight.shape):
            weight.assign(values[name])
        elif name in values or name not in optional:
            raise KitError(f"the stored weights lack {name}, of shape {tuple(weight.shape)}")


def without_last_labels(
    values: Mapping[str, keras.Variable], model: keras.Model, count: int
) -> dict[str, np.ndarray]:
    """`values` cut down to fit `model`, which has `count` labels fewer."""
    cut = {}
    for name, weight in named_weights(model).items():
        cut[name] = value = values[name].numpy()
        if value.shape[-1] != weight.shape[-1]:  # An output a label.
            cut[name] = value[..., :-count]
        elif value.shape != tuple(weight.shape):  # A patient's history: a label each, then none.
            cut[name] = np.delete(value, slice(-count - 1, -1), axis=0)
    return cut


def save_variables(
    path: Path, variables: Sequence[keras.Variable], metadata: dict[str, str] | None = None
) -> None:
    """A checkpoint, by position."""
    tensors = {str(at): np.asarray(variable.numpy()) for at, variable in enumerate(variables)}
    with replacing(path) as partial:
        try:
            safetensors.numpy.save_file(tensors, partial, metadata)
        except safetensors.SafetensorError as error:  # Its name for a full disk.
            raise KitError(f"cannot write {path}: {error}. {MAKE_ROOM}") from error


def restore_mean(paths: Sequence[Path], variables: Sequence[keras.Variable]) -> None:
    with ExitStack() as stack:
        files = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
        for position, variable in enumerate(variables):
            values = [file.get_tensor(str(position)).reshape(variable.shape) for file in files]
            variable.assign(np.mean(values, axis=0) if values[1:] else values[0])


def stored_metadata(path: Path) -> dict[str, str]:
    with safetensors.safe_open(path, "numpy") as file:
        return file.metadata()


def _stored_weights(bundle: Bundle) -> Path:
    if WEIGHTS_FILE not in bundle.manifest.checksums:
        raise KitError(f"{bundle.folder} holds only its served graph, no weights to train from")
    return bundle.verified(WEIGHTS_FILE)


def _restore_frozen(network: Network, bundle: Bundle, stored: Mapping[str, np.ndarray]) -> set[str]:
    """Download the layers that the bundle left out, and name their weights."""
    origin, left_out = (
        bundle.manifest.origin,
        named_weights(network.encoder.model()).keys() - stored,
    )
    if not left_out or origin.kind != "hub":
        return set()
    folder = hub.fetch(origin.name, checksum=origin.sha256)
    find_backbone(bundle.manifest.settings["backbone"]).load(network.encoder.model(), folder)
    return left_out


def _start_from_bundle(
    network: Network, backbone: str, labels: Sequence[str], parent: Bundle
) -> None:
    if (theirs := parent.manifest.settings["backbone"]) != backbone:
        raise KitError(f"{parent.folder} is a {theirs}, not a {backbone}; --set backbone={theirs}")
    stored = read_stored(parent)
    downloaded = _restore_frozen(network, parent, stored)
    shapes = {name: tuple(weight.shape) for name, weight in named_weights(network.model()).items()}
    misfits = {name for name in stored.keys() & shapes.keys() if stored[name].shape != shapes[name]}
    if any(not name.startswith((HEAD, PATIENT)) for name in misfits):
        raise KitError(f"{parent.folder} has another grid of patches; use its size and stride")
    same_labels = list(labels) == parent.manifest.labels and not misfits
    by_label = () if same_labels else (LAST_LAYER, PATIENT)
    # The parent may be of another system, with another head.
    new = {name for name in shapes if name.startswith((HEAD, PATIENT, "sentences"))}
    kept = {name: value for name, value in stored.items() if not name.startswith(by_label)}
    assign(network.model(), kept, downloaded | new)
    both_have_one = f"{LAST_LAYER}/0" in stored.keys() & shapes.keys()
    if not same_labels and both_have_one and parent.manifest.multiclass == network.multiclass:
        last_layer = stored[f"{LAST_LAYER}/0"], stored[f"{LAST_LAYER}/1"]
        _copy_last_layer(network, labels, parent.manifest.labels, last_layer)


def _copy_last_layer(
    network: Network,
    labels: Sequence[str],
    their_labels: Sequence[str],
    their_weights: tuple[np.ndarray, np.ndarray],
) -> None:
    """Labels that both models have keep what was learned for them."""
    layer = network.model().get_layer(LAST_LAYER)
    weights = layer.get_weights()
    for ours, theirs in zip(weights, their_weights, strict=True):
        if ours.shape[:-1] == theirs.shape[:-1]:
            for label in set(labels) & set(their_labels):
                ours[..., labels.index(label)] = theirs[..., their_labels.index(label)]
    layer.set_weights(weights)
