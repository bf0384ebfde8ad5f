"""Fills the templates of the pages and the model card. Every value is escaped."""

import base64
import io
import re
from collections.abc import Mapping
from functools import cache

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from kit import NOT_A_DEVICE
from kit.labels import display_name

_PATIENT_ROWS = {
    "image_alone": "The image alone",
    "without_history": "With sex, view and age",
    "with_history": "With those and history",
    "history_alone": "History alone, with no image",
    "gain_from_sex_view_age": "Gain from sex, view and age",
    "gain_from_history": "Gain from history",
}
AGREEMENT_ROWS = {
    "statements_agreed": "Flat statements that the labels agree with",
    "statements_a_film": "Flat statements a film",
    "possible_agreed": "Possible findings that they agree with",
    "denials_contradicted": "Denials that they contradict",
    "pneumothorax_raised": "Pneumothoraces stated or raised as possible",
    "findings_with_nothing_raised": "Films with one of the 11 findings whose draft raises nothing",
    "normal_with_nothing_raised": "Normal films whose draft raises nothing",
}


def render(*templates: str, **values: object) -> str:
    """Fill the first of these templates that exists."""
    return _environment().select_template(templates).render(**values)


def data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def jpeg_uri(pixels: np.ndarray, max_side: int | None = None) -> str:
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    if max_side:
        image.thumbnail((max_side, max_side))
    image.save(buffer, "jpeg", quality=85)
    return data_uri(buffer.getvalue(), "jpeg")


def with_interval(estimate: Mapping[str, float | None], digits: int = 3) -> str:
    if estimate["value"] is None:
        return "n/a"
    value, low, high = (f"{estimate[part]:.{digits}f}" for part in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def score_name(key: str) -> str:
    """`macro_auroc` → `Macro AUROC`; `f1/mass` → `F1, mass`."""
    words = key.replace("_common", " of the common labels").replace("_", " ").replace("/", ", ")
    return re.sub(r"\b(auroc|f1|ctr)\b|^\w", lambda found: found[0].upper(), words)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kit"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"interval": with_interval, "shown": display_name, "score": score_name}
    environment.globals |= {"not_a_device": NOT_A_DEVICE, "patient_rows": _PATIENT_ROWS}
    environment.globals["agreement_rows"] = AGREEMENT_ROWS
    return environment
