"""Things that should have come off, and devices that look like them and are no fault.

Each is a list of lines with their thickness, in widths of the chest from the point between the
apices. Both kinds are drawn alike, so only their shape and place can tell them apart.
"""

from collections.abc import Callable

import numpy as np

Random = np.random.Generator
Strokes = list[tuple[np.ndarray, float]]
Drawing = Callable[[np.ndarray, Random], Strokes]  # Takes a place in the lungs.


def _arc(centre: object, radii: object, start: float = 0, end: float = 360) -> np.ndarray:
    angles = np.radians(np.linspace(start, end, 32))
    return np.asarray(centre) + np.c_[np.cos(angles), np.sin(angles)] * np.asarray(radii)


def _dot(centre: object, diameter: float) -> tuple[np.ndarray, float]:
    return np.array([centre, centre]), diameter


def _turned(points: np.ndarray, radians: float) -> np.ndarray:
    cos, sin = np.cos(radians), np.sin(radians)
    return points @ np.array([[cos, sin], [-sin, cos]])


def _curve(*points: object) -> np.ndarray:
    """A cubic Bézier curve."""
    t = np.linspace(0, 1, 32)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    return weights @ np.array(points)


def _necklace(_: np.ndarray, random: Random) -> Strokes:
    """Hanging, close around the neck, or fallen to one side as in bed."""
    neck, level = random.uniform(0.18, 0.3), random.uniform(-0.28, -0.1)
    aside = random.normal(0, 0.3 if random.random() < 0.25 else 0.04)
    end = np.array([aside, level + 0.1 + 0.45 * random.random() ** 2])
    roundness, chain = random.uniform(0, 0.2), []
    for side in (-1, 1):
        start = np.array([side * neck, level]) + random.normal(0, 0.02, 2)
        bend = np.add(start, (side * random.uniform(-0.03, 0.06), 0.5 * (end[1] - level)))
        chain.append(_curve(start, bend, (end[0] + side * roundness, end[1]), end))
    if random.random() < 0.6:
        chain.append(_arc((0, level), (neck, random.uniform(0.01, 0.08)), 0, 180))
    thickness = random.uniform(0.005, 0.016)
    links = [_dot(point, 1.5 * thickness) for line in chain for point in line[::2]]
    cross = [
        (end + np.array(arm), 0.012) for arm in ([(0, 0), (0, 0.1)], [(-0.03, 0.04), (0.03, 0.04)])
    ]
    pendant = (cross, [_dot(end, random.uniform(0.03, 0.06))], [])[random.integers(3)]
    return [(line, thickness) for line in chain] + links * int(random.integers(2)) + pendant


def _earrings(_: np.ndarray, random: Random) -> Strokes:
    apart, level = random.uniform(0.22, 0.36), random.uniform(-0.34, -0.14)
    size, kind, strokes = random.uniform(0.025, 0.08), random.integers(3), []
    for side in (-1, 1):
        centre = random.normal((side * apart, level), 0.015)
        hoop = _arc(centre, (size * random.uniform(0.2, 1), size))
        beads = [_dot(np.add(centre, (0, y)), 0.022) for y in np.arange(-size, size, 0.025)]
        strokes += ([(hoop, 0.009)], [(hoop, 0.015)], beads)[kind]
    return strokes


def _bra(_: np.ndarray, random: Random) -> Strokes:
    """Its wires, the hooks at the back and the straps' sliders; seldom all three."""
    level, radius = random.uniform(0.45, 0.85), random.uniform(0.2, 0.33)
    middle, strap = random.normal(0, 0.04), random.uniform(-0.05, 0.4)
    wires, sliders = [], []
    for side in (-1, 1):
        radii = radius, radius * random.uniform(0.7, 1)
        cup = _arc((radius + 0.03, level), radii, *random.normal((0, 165), 12))
        wires.append((cup * (side, 1) + (middle, 0), 0.008))
        at = (side * random.uniform(0.3, 0.6), strap + random.normal(0, 0.04))
        frame = np.array([(-1, 0), (-1, -1), (1, -1), (1, 1), (-1, 1), (-1, 0), (1, 0)]) * 0.022
        sliders.append((at + _turned(frame, random.normal(0, 0.4)), 0.006))
        sliders.append((_arc(np.add(at, (0, random.uniform(0.1, 0.2))), 0.02), 0.006))
    hooks = [
        (_arc((middle + 0.045 * column, level + 0.04 * row), (0.011, 0.006)), 0.008)
        for column in range(-1, random.integers(1, 3))
        for row in range(random.integers(2, 4))
    ]
    return (wires, wires + hooks, wires + hooks + sliders, hooks + sliders)[random.integers(4)]


def _snaps(_: np.ndarray, random: Random) -> Strokes:
    """A gown's, along the shoulders and down the arms."""
    size, strokes = random.uniform(0.011, 0.016), []
    for side in (-1, 1):
        for x in random.uniform(0.25, 0.45) + 0.2 * np.arange(random.integers(2, 4)):
            at = random.normal((side * x, -0.16 + 0.8 * (x - 0.25) ** 2), 0.045)
            ring = _arc((0, 0), (size, size * random.uniform(0.3, 1)))
            strokes.append((at + _turned(ring, random.uniform(0, np.pi)), 1.3 * size))
    return strokes


def _buttons(_: np.ndarray, random: Random) -> Strokes:
    first = random.normal(0, 0.08), random.uniform(0, 0.4)
    step = np.array([random.normal(0, 0.02), random.uniform(0.14, 0.35)])
    size = random.uniform(0.012, 0.02)
    return [(_arc(first + step * number, size), 0.8 * size) for number in range(4)]


def _piercings(_: np.ndarray, random: Random) -> Strokes:
    level, is_ring, strokes = random.uniform(0.5, 0.75), random.random() < 0.6, []
    for side in random.permutation([-1, 1])[: 1 + (random.random() < 0.7)]:
        at = np.array([side * random.uniform(0.28, 0.42), level + random.normal(0, 0.02)])
        bar = at + _turned(np.array([(-0.03, 0), (0.03, 0)]), random.normal(0, 0.3))
        line = _arc(at, random.uniform(0.02, 0.032), 110, 430) if is_ring else bar
        strokes += [(line, 0.008), _dot(line[0], 0.02), _dot(line[-1], 0.02)]
    return strokes


def _coins(place: np.ndarray, random: Random) -> Strokes:
    offsets = [0, *random.normal(0, 0.07, (random.integers(3), 2))]
    return [_dot(place + offset, random.uniform(0.06, 0.1)) for offset in offsets]


def _pin(place: np.ndarray, random: Random) -> Strokes:
    """A safety pin or paper clip; when thick, a pen or a key."""
    loop = _turned(_arc((0, 0), (random.uniform(0.06, 0.13), 0.016)), random.uniform(0, np.pi))
    return [(place + loop, random.choice((0.007, 0.007, 0.03))), _dot(place + loop[0], 0.025)]


def _zip(place: np.ndarray, random: Random) -> Strokes:
    heights, slope = np.arange(-0.2, 0.2, 0.022), random.normal(0, 0.1)
    teeth = [place + np.array([(slope * y - 0.015, y), (slope * y + 0.015, y)]) for y in heights]
    return [*((tooth, 0.009) for tooth in teeth), (teeth[0] + [(0, 0), (0, -0.06)], 0.035)]


def _monitor_leads(place: np.ndarray, random: Random) -> Strokes:
    plug, strokes = (random.choice((-1, 1)), random.uniform(-0.2, 1.2)), []
    for electrode in (place, *random.uniform((-0.55, 0), (0.55, 0.9), (2, 2))):
        bends = np.linspace(electrode, plug, 4)[1:3] + random.normal(0, 0.3, (2, 2))
        strokes += [(_curve(electrode, *bends, plug), 0.006), _dot(electrode, 0.04)]
    return strokes


def _port(place: np.ndarray, random: Random) -> Strokes:
    line = _curve(place, (place[0], -0.1), (-0.1, -0.1), (-0.08, 0.4))
    return [(_arc(place, random.uniform(0.025, 0.04, 2)), 0.022), (line, 0.005)]


REMOVABLE: tuple[Drawing, ...] = (
    *[_necklace] * 4, *[_bra] * 4, *[_snaps] * 3, *[_earrings] * 3,
    _buttons, _buttons, _piercings, _coins, _pin, _zip,
)  # fmt: skip
DEVICES: tuple[Drawing, ...] = (_monitor_leads, _port)
