"""Is this an upright frontal chest film? Judged from the feature map that chexnet makes anyway.

The out-of-distribution score has two terms. One is the distance from the training films, which
grows for any kind of picture that is not like them. The other is a linear model of the near misses:
a chest film that is turned, a negative, or shows one lung field as a lateral does. A second
linear model tells a mirrored film, which is read with a caution.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from kit.datasets.identity import study_keys
from kit.errors import RefusedImage, SkippedImage
from kit.imaging.film import LATERAL, Film
from kit.imaging.reader import read_film
from kit.parallel import ordered_map, progress
from kit.serving.anatomy import MIRRORED, Segmenter, shipped_segmenter
from kit.serving.bundle import shipped
from kit.serving.classifier import Classifier
from kit.serving.decisions import activate
from kit.serving.manifest import Manifest
from kit.serving.predictor import LATERAL_VIEW, Check

if TYPE_CHECKING:  # Prediction starts sooner without pandas.
    from kit.datasets.studies import Studies

GATE_FILE, GATE_MODEL = "gate.safetensors", "chexnet"
KINDS = ("upright", "turned", "negative", "lateral")
MAY_BE_LATERAL = "may_be_lateral"

_HINTS = {
    "turned": "sideways or upside down",
    "negative": "like a negative",
    "lateral": "like a lateral",
}
_DISTANCE_WEIGHT = np.array([8])  # In a gate that stores none.
_BORDERLINE = 1.5  # Past the threshold. A very ill chest may lie there, so anatomy is asked too.
_HINT_CONFIDENCE = 0.9

# In a manifest's details: how far past the threshold the model's own training films lie, or `None`
# if they are other pictures than frontal chest films.
ALLOWANCE = "frontal_chest_allowance"
# The graphs of vit8, vit14 and quality as they were shipped. Users' recalibrated copies have them.
_GATED_IN_FORMAT_1 = {"d7a9264da7785aba", "1e27f1d41a2b72ea", "8b3f2dbba69e8134"}
_SAMPLE = 100
_LEAST_PASSING = 1 / 3
_NEAR_MISS = 4.0  # Past the threshold. Most laterals and other body parts lie further out.
_COVERED, _MARGIN = 0.98, 1.0  # A stray lateral among the training films opens no gate.
_UNUSUAL = "The picture may not be an upright frontal chest film. The findings may not hold."


def describe(feature_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The features of the whole film, and of its ninths. Roots make them nearer to normal."""
    edges = np.round(np.linspace(0, len(feature_map), 4)).astype(int)
    sums = np.add.reduceat(np.add.reduceat(feature_map, edges[:-1], axis=0), edges[:-1], axis=1)
    ninths = sums / np.outer(np.diff(edges), np.diff(edges))[..., None]
    return np.sqrt(feature_map.mean(axis=(0, 1))), np.sqrt(ninths, dtype=np.float32).ravel()


def judge(
    fitted: Mapping[str, np.ndarray], whole: np.ndarray, ninths: np.ndarray
) -> tuple[float, str]:
    """The out-of-distribution score, and what else the picture probably is, if that is clear."""
    centred = whole - fitted["mean"]
    along = fitted["directions"] @ centred
    rest = (centred @ centred - along @ along) / fitted["variances"][-1]
    distance = np.sqrt((along**2 @ (1 / fitted["variances"][:-1]) + rest) / len(whole))
    logits = fitted["kind_weights"] @ ninths + fitted["kind_biases"]
    weight = fitted.get("distance_weight", _DISTANCE_WEIGHT).item()
    score = np.logaddexp.reduce(logits[1:]) - logits[0] + weight * (distance - 1)
    is_clear = activate(logits, True).max() > _HINT_CONFIDENCE
    return float(score), _HINTS.get(KINDS[logits.argmax()], "") if is_clear else ""


class Gate:
    def __init__(self, encoder: Classifier) -> None:
        self.encoder = encoder
        self._fitted = safetensors.numpy.load_file(encoder.bundle.verified(GATE_FILE))

    def excess(self, film: Film) -> tuple[float, str, bool]:
        """The score less the threshold, a hint, and whether the film looks mirrored."""
        fitted, (whole, ninths) = self._fitted, describe(self.encoder.feature_map(film))
        score, hint = judge(fitted, whole, ninths)
        mirror = fitted.get("mirror_weights")
        is_mirrored = mirror is not None and mirror @ ninths > fitted["mirror_threshold"].item()
        return score - fitted["threshold"].item(), hint, bool(is_mirrored)

    def check(self, film: Film, allowance: float = 0) -> list[str]:
        """A `Check`. On a shared film, a model with the same encoder has its pass for free."""
        excess, hint, is_mirrored = self.excess(film)
        if 0 < excess < _BORDERLINE and shipped_segmenter().read(film).is_surely_a_chest:
            excess = 0
        if excess > allowance:
            looks = f"; it looks {hint}" if hint else ""
            raise RefusedImage(f"not an upright frontal chest film{looks}")
        return [_UNUSUAL] * (excess > 0) + [MIRRORED] * is_mirrored


@cache
def shipped_gate() -> Gate:
    return Gate(Classifier(shipped(GATE_MODEL)))


def gate_for(encoder: Classifier, allowance: float) -> Check:
    gate = Gate(encoder) if GATE_FILE in encoder.manifest.checksums else shipped_gate()
    return partial(gate.check, allowance=allowance)


def gate_when_unsure(segmenter: Segmenter, allowance: float) -> Check:
    """For a model that is many times faster than the gate, and knows a chest when it sees one."""

    def check(film: Film) -> list[str]:
        is_sure = segmenter.read(film).is_surely_a_chest
        return [] if is_sure else shipped_gate().check(film, allowance)

    return check


def allowance_of(*manifests: Manifest) -> float | None:
    """That of the first of a model and its encoder to have one. `None` means no gate."""
    if any(manifest.synthetic for manifest in manifests):
        return None
    for manifest in manifests:
        if ALLOWANCE in manifest.details:
            return manifest.details[ALLOWANCE]
        graphs = {checksum[:16] for checksum in manifest.checksums.values()}
        if GATE_FILE in manifest.checksums or graphs & _GATED_IN_FORMAT_1:
            return 0.0
    return None


def describe_films(paths: Sequence[str]) -> dict[str, float | None]:
    """What a manifest's details say of these training films, judged from a sample of them."""
    files = list(dict.fromkeys(paths))
    chosen = np.random.default_rng(0).permutation(len(files))[:_SAMPLE]
    excess = _excesses([files[at] for at in chosen])[0]
    excess = excess[~np.isnan(excess)]
    passing = np.mean(excess <= 0) if len(excess) else 0
    if passing < _LEAST_PASSING or np.quantile(excess, 0.9) > _NEAR_MISS:
        return {ALLOWANCE: None}
    return {ALLOWANCE: round(max(0.0, float(np.quantile(excess, _COVERED)) + _MARGIN), 2)}


def without_laterals(studies: "Studies") -> "Studies":
    """Exclude the laterals among the rows whose source leaves them unmarked: `may_be_lateral`."""
    table = studies.table
    unsure = (table[MAY_BE_LATERAL].eq(True) & table["left_out"].eq("")).to_numpy(bool)
    if not unsure.any():
        return studies
    lateral = np.zeros(len(table), bool)
    rows = table[unsure]
    excess, said = _excesses(rows["path"].tolist())
    # A lateral's header may say PA too, but a study's most frontal film is what its header says.
    keys = rows.assign(excess=np.where(said == LATERAL, np.inf, excess)).groupby(study_keys(rows))
    is_frontal = (keys["excess"].rank(method="first") == 1) & np.isin(said, ("PA", "AP"))
    lateral[unsure] = ((excess > 0) & ~is_frontal) | (said == LATERAL)
    views = table["view"].mask(lateral, LATERAL)
    looked_at = studies.assign(view=views, **{MAY_BE_LATERAL: False})
    return looked_at.exclude(lateral, LATERAL_VIEW)


def _excesses(paths: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """NaN for a file that cannot be read; and the view in each one's header."""

    def excess(path: str) -> tuple[float, str]:
        try:
            film = read_film(path)
            return gate.excess(film)[0], film.view
        except (RefusedImage, SkippedImage):
            return np.nan, ""

    gate = shipped_gate()
    each = list(progress(ordered_map(excess, paths), "Checking views", len(paths)))
    return np.array([one for one, _ in each]), np.array([view for _, view in each])
