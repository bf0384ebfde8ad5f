"""Shows a run's files in Jupyter or Colab: end a cell with one of these calls."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import numpy as np

from kit.files import PathLike
from kit.rendering import data_uri, jpeg_uri

_FORMATS = {".png": "png", ".jpg": "jpeg"}


@dataclass(frozen=True)
class Shown:
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html


def pictures(*sources: PathLike | np.ndarray) -> Shown:
    """PNG or JPEG files, or 8-bit pixels."""
    style = "max-width: 100%; margin: 4px"
    return Shown("".join(f'<img src="{_uri(source)}" style="{style}">' for source in sources))


def page(path: PathLike) -> Shown:
    """An HTML file, in a frame so that its styles stay out of the notebook."""
    content = escape(Path(path).read_text(encoding="utf-8"))
    style = "width: 100%; height: 800px; border: 0; background: white"
    return Shown(f'<iframe sandbox srcdoc="{content}" style="{style}"></iframe>')


def _uri(source: PathLike | np.ndarray) -> str:
    if isinstance(source, np.ndarray):
        return jpeg_uri(source)
    return data_uri(Path(source).read_bytes(), _FORMATS[Path(source).suffix])
