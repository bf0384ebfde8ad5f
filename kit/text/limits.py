"""How long a report may be, and reading one from a file."""

from pathlib import Path

from kit.errors import KitError

MAX_REPORT_CHARACTERS = 100_000


def check_report_size(text: str, name: str = "the report") -> None:
    if len(text) > MAX_REPORT_CHARACTERS:
        raise KitError(
            f"{name} has {len(text):,} characters, over the limit of {MAX_REPORT_CHARACTERS:,}"
        )


def read_report_file(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_REPORT_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise KitError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_REPORT_CHARACTERS:
        raise KitError(f"{path} is over the limit of {MAX_REPORT_CHARACTERS:,} characters a report")
    return text
