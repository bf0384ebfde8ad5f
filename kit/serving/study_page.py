"""A study's reading as one self-contained page. It names no file and no patient."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from kit.files import write_text
from kit.imaging.film import Film
from kit.imaging.heatmap import HeatMap
from kit.rendering import jpeg_uri, render
from kit.serving.calls import PRESENT
from kit.serving.study_reading import StudyReading

_FILM_SIDE, _MAP_SIDE = 900, 360


class _Picture(NamedTuple):
    label: str
    uri: str


def study_page(study: StudyReading) -> str:
    films = [outcome.film for outcome in study.films.frontals if outcome.film]
    shown = [film for film in films if not film.burned_in_text]
    maps = [(label, *study.heat_map(label)) for label in study.called(PRESENT)]
    maps += [(fault.name, film, fault.heat_map) for film, fault in study.faults]
    return render(
        "study.html",
        study=study,
        films=[jpeg_uri(film.pixels, _FILM_SIDE) for film in shown],
        withheld=len(shown) < len(films),
        maps=[_overlay(*parts) for parts in maps if not parts[1].burned_in_text],
    )


def write_study_page(study: StudyReading, folder: Path) -> Path:
    """Named by its contents, so it never replaces another study's page."""
    page = study_page(study)
    path = folder / f"study_{hashlib.sha256(page.encode()).hexdigest()[:12]}.html"
    write_text(path, page)
    return path


def _overlay(label: str, film: Film, heat_map: HeatMap) -> _Picture:
    return _Picture(label, jpeg_uri(heat_map.overlay(film.pixels, _MAP_SIDE)))
