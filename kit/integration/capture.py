"""The picture of a secondary capture: the films, a legend beside them, and heat maps below."""

from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np

from kit import NAME, NOT_A_DEVICE, __version__
from kit.imaging.film import Film
from kit.imaging.preprocess import resize
from kit.integration.encoding import plain_text
from kit.integration.result import Result, title
from kit.serving.decisions import ABSENT, INDETERMINATE, NOT_VALIDATED, POSSIBLE, PRESENT
from kit.serving.study_reading import StudyReading

Colour = tuple[int, int, int]

_WIDTH, _FILM_SIDE, _MAP_SIDE = 1020, 600, 204
_LINE, _MARGIN = 22, 12
_FONT, _FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.55
_MOST_FILMS = 4
_WHITE, _GREY, _RED, _AMBER = (255, 255, 255), (175, 182, 192), (255, 120, 105), (255, 200, 70)


def draw_capture(study: StudyReading, result: Result) -> np.ndarray:
    """RGB. `result` may tell of more films than `study` has."""
    films = [outcome.film for outcome in study.films.frontals if outcome.film]
    films.sort(key=lambda film: film is not study.measured_film)
    shown = [_film(study, film) for film in films[:_MOST_FILMS]]
    legend = [line for text, colour in _legend(study, result) for line in _lines(text, colour)]
    if len(films) > _MOST_FILMS:
        legend += _lines(f"{_MOST_FILMS} of the {len(films)} films are shown.", _GREY)
    maps = [(label, *study.heat_map(label)) for label in study.called(PRESENT)]
    maps += [(fault.name, film, fault.heat_map) for film, fault in study.faults]
    small = {id(film): film for _, film, _ in maps}
    pixels = {key: _fitted(film, _MAP_SIDE) for key, film in small.items()}

    banner = _lines(f"{NAME} {__version__}. {NOT_A_DEVICE}", _AMBER, _WIDTH)
    placed = _stacked(banner, 0, _MARGIN // 2)
    top = _bottom(placed) + _MARGIN // 2
    placed += _stacked(shown, 0, top) + _stacked(legend, _FILM_SIDE, top)
    if maps:
        key = "Heat maps: yellow is where the model looked most. They do not outline a finding."
        placed += _stacked(_lines(key, _GREY, _WIDTH), 0, _bottom(placed) + _MARGIN // 2)
    for at, (label, film, heat_map) in enumerate(maps):
        left = at * _MAP_SIDE % _WIDTH
        top = top if left else _bottom(placed)
        caption = _lines(title(label), _WHITE, _MAP_SIDE)
        placed += _stacked([*caption, heat_map.overlay(pixels[id(film)])], left, top)

    canvas = np.zeros((_bottom(placed), _WIDTH, 3), np.uint8)
    for left, top, picture in placed:
        canvas[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return canvas


def _film(study: StudyReading, film: Film) -> np.ndarray:
    if study.anatomy and film is study.measured_film:
        return study.anatomy.overlay(film, _FILM_SIDE)
    return cv2.cvtColor(_fitted(film, _FILM_SIDE), cv2.COLOR_GRAY2RGB)


def _legend(study: StudyReading, result: Result) -> Iterator[tuple[str, Colour]]:
    def called(call: str) -> list[str]:
        found = (one for one in result.findings if one.grade == call)
        if call in (ABSENT, NOT_VALIDATED):
            return [title(one.label) for one in found]
        named = ((", ".join(filter(None, (title(f.label), f.side))), f.probability) for f in found)
        return [f"{name} {probability:.1%}" for name, probability in named]

    yield from ((caution, _AMBER) for caution in result.cautions)
    if result.abnormality is not None:
        yield f"Abnormality: {result.abnormality:.2f}", _WHITE
    yield "Called present, with probability:", _WHITE
    yield from ((f"   {text}", _RED) for text in called(PRESENT))
    if not called(PRESENT):
        yield "   None of the assessed findings", _GREY
    for call, colour in ((POSSIBLE, _AMBER), (INDETERMINATE, _GREY)):
        if called(call):
            yield f"{call.capitalize()}:", _WHITE
            yield from ((f"   {text}", colour) for text in called(call))
    for heading, call in (("Called absent", ABSENT), ("Not assessed", NOT_VALIDATED)):
        if called(call):
            yield f"{heading}: {', '.join(called(call))}.", _GREY
    if result.ctr is not None:
        yield f"Cardiothoracic ratio: {result.ctr:.2f}", _WHITE
    if study.anatomy and study.anatomy.lines:
        yield "It is the yellow line over the green one. Check their ends by eye.", _GREY
    if study.anatomy:
        yield "The model's outlines: lungs in blue, heart in red.", _GREY
    yield from ((caution, _AMBER) for caution in result.ctr_cautions)
    for name, advice in result.faults.items():
        yield f"Quality: {title(name)}. {advice}", _WHITE
    yield "The models know only these findings, so they cannot clear a film.", _GREY


def _fitted(film: Film, side: int) -> np.ndarray:
    """With square pixels, and `side` of them on the longer side."""
    height, width = film.pixels.shape[0] * film.pixel_aspect, film.pixels.shape[1]
    scale = side / max(height, width)
    return resize(film.pixels, max(1, round(width * scale)), max(1, round(height * scale)))


@lru_cache(256)
def _lines(text: str, colour: Colour, width: int = _WIDTH - _FILM_SIDE) -> list[np.ndarray]:
    """A strip for each line of the wrapped text."""
    first, *words = plain_text(text).rstrip().split(" ")
    lines = [first]
    for word in words:
        longer = f"{lines[-1]} {word}"
        if cv2.getTextSize(longer, _FONT, _FONT_SCALE, 1)[0][0] <= width - 2 * _MARGIN:
            lines[-1] = longer
        else:
            lines.append(word)
    strips = [np.zeros((_LINE, width, 3), np.uint8) for _ in lines]
    for strip, line in zip(strips, lines, strict=True):
        cv2.putText(strip, line, (_MARGIN, _LINE - 6), _FONT, _FONT_SCALE, colour, 1, cv2.LINE_AA)
    return strips


def _stacked(pictures: list[np.ndarray], left: int, top: int) -> list[tuple[int, int, np.ndarray]]:
    placed = []
    for picture in pictures:
        placed.append((left, top, picture))
        top += len(picture)
    return placed


def _bottom(placed: list[tuple[int, int, np.ndarray]]) -> int:
    return max(top + len(picture) for _, top, picture in placed)
