"""Guards every output path, and tells the kit's own results from a user's files.

A result is known by what it holds, so no marker is left beside it, and one that the user has since
edited into something else is the user's.
"""

import csv
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from kit import NAME
from kit.errors import KitError
from kit.files import LONGEST_NAME, RUN_FILE, SHIPPED, PathLike, replacing
from kit.labels import FINDINGS


class Kind(Enum):
    """What a command writes. The value is how a message names it."""

    PREDICTIONS = "a table of kit.predict"
    FAULT_RATES = "a summary of kit.predict"
    FEATURES = "the features of kit.predict"
    PICTURE = "a heat map or a mask"
    STUDIES = "a table of kit.read"
    FIGURE = "a figure"
    PAGE = "a page of kit.read"
    DICOM = "a DICOM result of kit.read"
    LABELS = "a table of kit.label"
    UNMATCHED = "a list of rows and files that were not joined"
    AUDIT = "a result of kit.audit"
    EVALUATION = "a result of kit.evaluate"
    PROBE = "a result of kit.probe"
    COMPARISON = "a result of kit.compare"
    RUN = "part of a training run"
    BUNDLE = "a model"
    FOLDER = "a folder"  # For files that are checked one by one, or that replace nothing.


class Output(NamedTuple):
    path: PathLike | None  # `None` if it was not asked for.
    kind: Kind


INDEX_PAGE = "index.html"  # Of the pages of `kit.read`.

# The kinds whose output is a folder, and the names that they write there.
_RUN_FOLDERS = ("bundle", "cache", "checkpoints", "folds", "simulated")
_EVALUATED = r"metrics\.json|report\.html|(predictions|unmatched)\.csv"
_NAMES_IN_FOLDER = {
    Kind.AUDIT: r"audit\.json|report\.html|(leaks|duplicates|left_out|unmatched)\.csv",
    Kind.EVALUATION: _EVALUATED,
    Kind.PROBE: r"probe\.json",
    Kind.COMPARISON: r"comparison\.(csv|md)",
    Kind.RUN: rf"{_EVALUATED}|(run|triplets)\.json"
    r"|(split|history|sweep|classifiers|report_labels)\.csv"
    r"|(history|sweep|exploration)\.png|" + "|".join(_RUN_FOLDERS),
}
_JSON_KEYS = {
    "audit.json": (Kind.AUDIT, {"films_with_copies", "problems"}),
    "metrics.json": (Kind.EVALUATION, {"data"}),
    "probe.json": (Kind.PROBE, {"probes", "system"}),
    RUN_FILE: (Kind.RUN, {"identity"}),
    "bundle.json": (Kind.BUNDLE, {"format_version", "graphs"}),
}
# Whole header rows: a table with a column more is the user's.
_PREDICTED = (
    r"p_[^,]+|findings|possible|abnormality|cautions|ctr|advice|view|device|report"
    r"|indeterminate|not_assessed|disagreements|disagreement_(sentences|strength)"
)
_HEADERS = {
    Kind.PREDICTIONS: rf"path,status(,({_PREDICTED}))+",
    Kind.STUDIES: rf"path,status,view,priority(,({_PREDICTED}|faults|files|page|dicom"
    r"|[^,]+_findings|[^,]+_p_[^,]+|study_uid|patient_id|accession))+",
    Kind.EVALUATION: rf"path,status(,({_PREDICTED}|(y|dice)_[^,]+|fold|against_[^,]+))+",
    Kind.FAULT_RATES: r"by,group,films,any_fault(,[^,]+)*",
    Kind.AUDIT: r"kind,patient_id,files|path,source,left_out"
    r"|copy_group,path,patient_id,source,split,labels",
    Kind.UNMATCHED: r"row,path,key,cause",
    Kind.COMPARISON: r"variant,.*macro_auroc.*",
    Kind.LABELS: r".+,evidence",
}
_TABLES = (Kind.PREDICTIONS, Kind.FAULT_RATES, Kind.STUDIES, Kind.LABELS)
_FORMATS = re.compile(
    r".*\.(xls[xmb]?|ods|parquet|feather|jsonl?|xml|html?|pdf|docx?|toml|ya?ml|md|py|ipynb|db|sqlite"
    r"|np[yz]|pkl|pickle|h5|hdf5|mat|pt|keras|tflite|safetensors|zip|tar|t?gz|bz2|xz|zst"
    r"|png|jpe?g|tiff?|bmp|gif|webp|dcm|dicom|[ct]sv)"
)
_TABLE_NAME = re.compile(r".*\.[ct]sv(\.gz)?")
_PICTURE_NAME = re.compile(r"[1-9]\d*_.*_.+\.png", re.DOTALL)  # The row, the film and the label.
_DICOM_NAME = re.compile(r"study_[0-9a-f]{16}_(capture|report)\.dcm")
_FIGURE_NAME = re.compile(r"[a-z][a-z0-9_]*\.png")
_BUNDLE_SUFFIXES = (".tflite", ".safetensors", ".json", ".md")
_RESULT_SUFFIXES = (".csv", ".tsv", ".gz", ".html", ".npy", *_BUNDLE_SUFFIXES)
_SHEET_SIZE, _PEAK_TINT = (1536, 1024), range(130, 142)
_PAGE_STYLE = b"body { font: 15px/1.5 system-ui, sans-serif; color: #1c2530;"
_FIGURE_DPI = 110
_PNG_HEADER_BYTES = 33  # The signature, and the IHDR chunk.
_FEATURES = re.compile(rb"{'descr': '<f4', 'fortran_order': False, 'shape': \((\d+), \d+\)(, )?}")
_ELSEWHERE = "write the results somewhere else"
_ROWS_LOOKED_AT, _LARGEST_JSON = 1000, 50_000_000


def check(outputs: Iterable[Output], inputs: Iterable[PathLike | None]) -> None:
    """Raise `KitError` unless all of `outputs` can be written with nothing lost.

    `inputs` are all that is read: the arguments, the files that they list, and bundles' folders.
    """
    wanted = [(Path(path), kind) for path, kind in outputs if path is not None]
    for path, kind in wanted:
        _check_place(path, kind)
    _check_apart(wanted)
    replaced = [found for path, kind in wanted for found in _replaced(path, kind)]
    if replaced:
        _check_inputs([path for path, _ in replaced], inputs)
    tables = [path for path, kind in replaced if kind is Kind.PREDICTIONS]
    for path, kind in replaced:
        if not (kind is Kind.FEATURES and any(_are_features_of(t, path) for t in tables)):
            _check_owner(path, kind)


def kind_of(path: Path) -> Kind | None:
    """What the kit wrote at `path`, or `None` if it is anything else."""
    try:
        kind = _kind_of_content(path) if path.is_file() else None
        if re.fullmatch(_NAMES_IN_FOLDER[Kind.RUN], path.name):
            is_edited = path.name == "predictions.csv" and kind is None
            if not is_edited and _holds(path.parent, RUN_FILE):
                return Kind.RUN
            if kind is Kind.PREDICTIONS and _holds(path.parent, "metrics.json"):
                return Kind.EVALUATION
    except (OSError, ValueError, EOFError, csv.Error, zlib.error, Image.DecompressionBombError):
        return None
    return kind


def is_result(path: PathLike) -> bool:
    """Whether a search for data passes over this file or folder. A film costs no read.

    The tables of `kit.label` and `kit.simulate` are made to be data.
    """
    name = os.path.basename(path)
    if name in _RUN_FOLDERS:
        may_be = True
    elif name.endswith(".jpg"):
        may_be = _is_among_sheets(path)
    elif name.endswith(".dcm"):  # One that is renamed is skipped when it is read.
        may_be = bool(_DICOM_NAME.fullmatch(name))
    elif name.endswith(".png"):
        may_be = bool(_PICTURE_NAME.fullmatch(name)) or (
            bool(_FIGURE_NAME.fullmatch(name)) and _is_among_results(path)
        )
    else:
        may_be = name.lower().endswith(_RESULT_SUFFIXES)
    return may_be and kind_of(Path(path)) not in (None, Kind.LABELS)


def picture_path(folder: Path, row: int, film: str, label: str) -> Path:
    """Where the heat map or mask of a table's row goes. A file system allows 255 bytes a name."""
    stem = os.path.splitext(os.path.basename(film))[0][:100]
    stem, label = (
        os.fsencode(text)[:most].decode(errors="ignore")
        for text, most in ((stem, 140), (label, 100))
    )
    return folder / f"{row}_{stem}_{label}.png"


def write_picture(path: Path, pixels: np.ndarray) -> None:
    """Write a PNG that says who made it, at a `picture_path`."""
    import cv2  # Its encoder is faster than Pillow's, which tries every filter on every row.

    _, png = cv2.imencode(
        ".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR) if pixels.ndim == 3 else pixels
    )
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(png[:_PNG_HEADER_BYTES].data)
        PngImagePlugin.putchunk(file, b"tEXt", f"Software\0{NAME}".encode())
        file.write(png[_PNG_HEADER_BYTES:].data)


def page_name(page: bytes) -> str:
    """Named by its contents, a page never replaces another study's."""
    return f"study_{hashlib.sha256(page).hexdigest()[:12]}.html"


def dicom_name(instance_uid: str, part: str) -> str:
    """`part` is `capture` or `report`. The name holds no identifier."""
    return f"study_{hashlib.sha256(instance_uid.encode()).hexdigest()[:16]}_{part}.dcm"


def features_header(rows: int, width: int) -> bytes:
    """The start of a `.npy` file of float32, known as ours by lacking NumPy's last comma."""
    text = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {width})}}".encode()
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(0x75) + b"\n"


def _is_folder(kind: Kind) -> bool:
    return kind in (Kind.FOLDER, Kind.BUNDLE, *_NAMES_IN_FOLDER)


def _check_place(path: Path, kind: Kind) -> None:
    real = Path(os.path.realpath(path))
    if max(len(os.fsencode(part)) for part in real.parts) > LONGEST_NAME:
        raise KitError(f"{path} has too long a name; the most is {LONGEST_NAME} bytes")
    existing = [place for place in (real, *real.parents) if place.exists()]
    if _file_id(SHIPPED) in map(_file_id, existing):
        raise KitError(f"{path} is among the shipped models; {_ELSEWHERE}")
    if (existing[0] != real or _is_folder(kind)) and not existing[0].is_dir():
        raise KitError(f"cannot write {path}: {existing[0]} is a file, not a folder")
    if _is_folder(kind):
        if kind is Kind.EVALUATION and _holds(path, RUN_FILE):
            raise KitError(f"{path} holds a training run, with its own scores; {_ELSEWHERE}")
        if kind is Kind.BUNDLE and kind_of(real) is Kind.RUN:
            raise KitError(f"{path} is a training run's, whose scores are of it; {_ELSEWHERE}")
        return
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "a device or a pipe"
        raise KitError(f"{path} is {what}; give the name of a file")
    for name in {path.name.lower(), real.name.lower()}:
        if not _FORMATS.fullmatch(name):
            continue
        if kind in _TABLES and not _TABLE_NAME.fullmatch(name):
            raise KitError(f"{path} would hold a table; name it .csv, .tsv or .csv.gz")
        if kind is Kind.FEATURES and not name.endswith(".npy"):
            raise KitError(f"{path} would hold a NumPy array; name it .npy")


def _check_apart(outputs: list[tuple[Path, Kind]]) -> None:
    """Letter case is ignored, as macOS and Windows ignore it."""
    reals = [Path(os.path.realpath(path).casefold()) for path, _ in outputs]
    files: dict[object, int] = {}
    for at, ((path, kind), real) in enumerate(zip(outputs, reals, strict=True)):
        if not _is_folder(kind):
            for key in filter(None, (real, _file_id(path))):
                files.setdefault(key, at)
    for at, ((path, _), real) in enumerate(zip(outputs, reals, strict=True)):
        for key in (real, _file_id(path), *real.parents):
            if (other := files.get(key, at)) != at:
                raise KitError(
                    f"the outputs {outputs[other][0]} and {path} would replace each other; "
                    "give each a name of its own"
                )


def _replaced(path: Path, kind: Kind) -> list[tuple[Path, Kind]]:
    """What is there now, and would be gone."""
    if kind is Kind.FOLDER or not path.exists():
        return []
    if kind not in _NAMES_IN_FOLDER:
        return [(path, kind)]
    names = re.compile(_NAMES_IN_FOLDER[kind])
    # By the lower-case name, which is the same file only where case is ignored.
    found = (path / name.lower() for name in os.listdir(path) if names.fullmatch(name.lower()))
    return [(entry, kind) for entry in sorted(found) if entry.exists()]


def _check_inputs(replaced: list[Path], inputs: Iterable[PathLike | None]) -> None:
    by_id = {_file_id(path): path for path in replaced}
    # A run clears its folders whole. A bundle's folder may also hold the user's files.
    cleared = tuple(
        os.path.realpath(path) + os.sep
        for path in replaced
        if path.is_dir() and kind_of(path) is Kind.RUN and path.name != "bundle"
    )
    for given in filter(None, inputs):
        if clash := by_id.get(_file_id(given)):
            raise KitError(f"{clash} is an input; {_ELSEWHERE}")
        if cleared and os.path.realpath(given).startswith(cleared):
            raise KitError(f"{given} is an input, and the run would delete it; {_ELSEWHERE}")


def _check_owner(path: Path, kind: Kind) -> None:
    if kind is Kind.BUNDLE:
        if not _holds(path, "bundle.json") and any(path.glob("[!.]*")):
            raise KitError(f"{path} is not empty and holds no bundle; {_ELSEWHERE}")
        return
    if path.is_file() and not path.stat().st_size:  # As mktemp leaves it.
        return
    # A link is followed when writing, so it is its target that counts.
    found = kind_of(Path(os.path.realpath(path)))
    if found is not kind and not (found is Kind.UNMATCHED and kind in _NAMES_IN_FOLDER):
        what = found.value if found else "not a result of this command, or has been edited"
        raise KitError(f"{path} exists, and is {what}; remove it, or {_ELSEWHERE}")


def _are_features_of(table: Path, path: Path) -> bool:
    """Version 0.1 wrote NumPy's own header, so its features are known by the table they match."""
    with path.open("rb") as file:
        found = _FEATURES.search(file.read(128))
    with table.open(encoding="utf-8", errors="replace", newline="") as rows, suppress(csv.Error):
        return found is not None and int(found[1]) == sum(1 for _ in csv.reader(rows)) - 1
    return False


def _file_id(path: PathLike) -> tuple[int, int] | None:
    """Equal for every spelling of a file, and every link to it."""
    try:
        facts = os.stat(path)
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino


def _holds(folder: Path, name: str) -> bool:
    """Whether `folder` has the kit's own JSON file of that name."""
    path = folder / name
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size < _LARGEST_JSON:
            content = json.loads(path.read_bytes())
            if isinstance(content, dict) and _JSON_KEYS[name][1] <= content.keys():
                data = content.get("data")
                return name != "metrics.json" or (isinstance(data, dict) and "left_out" in data)
    return False


def _is_among_results(path: PathLike) -> bool:
    folder = os.path.dirname(os.path.abspath(path)).removesuffix(f"{os.sep}figures")
    return any(os.path.exists(f"{folder}/{name}") for name in ("metrics.json", RUN_FILE))


def _is_among_sheets(path: PathLike) -> bool:
    """The simulator's contact sheets, which lie beside its films."""
    folder = os.path.dirname(path)
    return os.path.basename(folder) == "sheets" and os.path.exists(f"{folder}/sound.jpg")


def _kind_of_content(path: Path) -> Kind | None:
    if path.name in _JSON_KEYS:
        return _JSON_KEYS[path.name][0] if _holds(path.parent, path.name) else None
    if path.name.endswith(_BUNDLE_SUFFIXES) and _holds(path.parent, "bundle.json"):
        listed = json.loads(path.with_name("bundle.json").read_bytes()).get("checksums", ())
        if path.name in (*listed, "card.md"):
            return Kind.BUNDLE
    if _is_among_sheets(path):
        with Image.open(path) as picture:
            return Kind.FIGURE if picture.size == _SHEET_SIZE else None
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith(b"\x89PNG"):
        return _kind_of_picture(path)
    if start[128:132] == b"DICM":  # The kit names itself in the file meta information.
        return Kind.DICOM if NAME.encode() in start else None
    if start.startswith(b"\x93NUMPY"):
        found = _FEATURES.search(start)
        return Kind.FEATURES if found and not found[2] else None
    if _PAGE_STYLE in start:
        is_index = path.name == INDEX_PAGE and b"<title>Index of " in start
        if is_index or path.name == page_name(path.read_bytes()):
            return Kind.PAGE
        if path.name == "report.html":
            return Kind.AUDIT if b"<title>Audit of" in start else Kind.EVALUATION
    if path.name == "comparison.md":
        return Kind.COMPARISON if b"| Variant |" in start else None
    return _kind_of_table(path, is_packed=start.startswith(b"\x1f\x8b"))


def _kind_of_picture(path: Path) -> Kind | None:
    with Image.open(path) as picture:
        software = picture.info.get("Software", "")
        if software == NAME:
            return Kind.PICTURE
        if software.startswith("Matplotlib"):
            is_figure = round(picture.info.get("dpi", (0,))[0]) == _FIGURE_DPI
            return Kind.FIGURE if is_figure else None
        # Version 0.1 did not sign its heat maps: grey, under yellow and red of a fixed opacity.
        if picture.info or picture.mode != "RGB" or not _PICTURE_NAME.fullmatch(path.name):
            return None
        red, green, blue = np.asarray(picture, np.int16).T
    is_warm = (red >= green) & (green >= blue)
    is_grey, peak = red == blue, (red - blue).max()
    is_overlay = is_warm.mean() > 0.8 and is_grey.mean() > 0.3 and peak in _PEAK_TINT
    return Kind.PICTURE if is_overlay else None


def _kind_of_table(path: Path, is_packed: bool) -> Kind | None:
    with (gzip.open if is_packed else open)(path, "rt", encoding="utf-8", newline="") as file:
        first = file.readline(100_000)
        delimiter = "\t" if "\t" in first else ","
        header = next(csv.reader([first], delimiter=delimiter), [])
        kind = next((k for k, row in _HEADERS.items() if re.fullmatch(row, ",".join(header))), None)
        if kind is None or (kind is Kind.EVALUATION and path.name != "predictions.csv"):
            return None
        rows = list(islice(csv.DictReader(file, header, delimiter=delimiter), _ROWS_LOOKED_AT))
    if kind is Kind.LABELS:
        return kind if all(map(_agrees_with_evidence, rows)) else None
    if header[1] == "status":
        scores = {row[name] for row in rows for name in header if name.startswith("p_")}
        are_labels = scores & {"0", "1", "-1"}  # The kit writes 0.0 and 1.0.
        statuses = {str(row["status"]).partition(": ")[0] for row in rows}
        return None if are_labels or statuses - {"ok", "refused", "skipped"} else kind
    return kind


def _agrees_with_evidence(row: dict[str, str]) -> bool:
    """Whether the labels that have a value are those for which words are quoted."""
    *_, last_label, _ = row
    quoted = set(re.findall(r"(?:^|\|)(\w+): ", row["evidence"] or ""))
    labelled = {name for name in (*FINDINGS, last_label, *quoted) if row.get(name)}
    is_unread = not row["evidence"] or row["evidence"].startswith("the report is ")
    return labelled == quoted and bool(quoted) != is_unread
