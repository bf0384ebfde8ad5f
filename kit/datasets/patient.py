"""What is known of a patient, as the vector that vit14 takes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kit.imaging.film import Film

UNKNOWN = -1.0  # Not 0, which is a man, a PA view or a one-year-old.

_SEXES, _VIEWS = {"M": 0, "F": 1}, {"PA": 0, "AP": 1}
_AGE_RANGE = (1, 97)


class Patient(NamedTuple):
    """Any field may be missing. `history` is labels joined by `|`, or `normal` for none."""

    sex: str = ""
    view: str = ""
    age: float | None = None
    history: str = ""

    def or_from_header(self, film: Film) -> "Patient":
        age = film.age if _is_missing(self.age) else self.age
        return Patient(self.sex or film.sex, self.view or film.view, age, self.history)

    def vector(self, labels: Sequence[str]) -> np.ndarray:
        """Sex, view, age, one value a label, and one for a history with none of them."""
        age = UNKNOWN if _is_missing(self.age) else np.interp(self.age or 0, _AGE_RANGE, (0, 1))
        earlier = np.isin(labels, self.history.split("|"))
        had_none = bool(self.history) and not earlier.any()
        facts = _SEXES.get(self.sex, UNKNOWN), _VIEWS.get(self.view, UNKNOWN), age
        return np.array([*facts, *earlier, had_none], np.float32)


NOTHING_KNOWN = Patient()


def _is_missing(age: float | None) -> bool:
    return age is None or bool(np.isnan(age))
