"""How long a report may be."""

from kit.errors import KitError

MAX_REPORT_CHARACTERS = 100_000


def check_report_size(text: str, name: str = "the report") -> None:
    if len(text) > MAX_REPORT_CHARACTERS:
        raise KitError(
            f"{name} has {len(text):,} characters, over the limit of {MAX_REPORT_CHARACTERS:,}"
        )
