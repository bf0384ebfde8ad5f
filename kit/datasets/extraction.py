"""Unpacks an archive of data, within limits and inside one folder."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from kit.datasets import zips
from kit.errors import KitError

MAX_UNPACKED_BYTES = 200 * 10**9
MAX_GROWTH = 100  # Films grow up to about 5 times, tables and reports 20.
SMALL_BYTES = 250 * 10**6  # Up to this size an archive may grow any number of times.

_BLOCK_BYTES = 4096  # What even an empty file or folder takes.
_UTF8_NAMES = 0x800
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError)


def extract(archive: Path, folder: Path, make_room: Callable[[int], None]) -> None:
    """`make_room` is told the bytes that the archive needs so far, before they are written."""
    limit = min(MAX_UNPACKED_BYTES, max(SMALL_BYTES, MAX_GROWTH * archive.stat().st_size))

    def admit(size: int) -> None:
        if size > limit:
            raise KitError(
                f"{archive} unpacks to more than {limit // 10**6:,} MB, the limit for an archive "
                "of its size; if you trust it, unpack it yourself and give the folder"
            )
        make_room(size)

    folder.mkdir()
    try:
        # By name, since a tar that ends with a workbook passes for a zip.
        is_zip = archive.name.lower().endswith(".zip")
        (_extract_zip if is_zip else _extract_tar)(archive, folder, admit)
    except (*_DAMAGE, OSError) as error:
        raise KitError(f"cannot unpack {archive}: {error}") from error


def _extract_zip(archive: Path, folder: Path, admit: Callable[[int], None]) -> None:
    with zips.open_zip(archive) as opened:
        members = opened.infolist()
        for member in members:
            member.filename = _inside(_name_as_meant(member), archive)
        size = sum(member.file_size + _BLOCK_BYTES for member in members)
        admit(size)
        if size > shutil.disk_usage(folder).free:
            raise KitError(f"{archive} needs {size // 10**6:,} MB, more than the disk has free")
        opened.extractall(folder, members)


def _extract_tar(archive: Path, folder: Path, admit: Callable[[int], None]) -> None:
    """A tar has no index, so each member is checked by its own header."""
    size = 0
    with tarfile.open(archive) as opened:
        for count, member in enumerate(opened, start=1):
            if count > zips.MAX_MEMBERS:
                raise KitError(f"{archive} is over the limit of {zips.MAX_MEMBERS:,} files")
            if not (member.isfile() or member.isdir() or member.islnk()):
                raise KitError(
                    f"{archive} holds {member.name!r}, a link or device; if you trust it, unpack "
                    "it yourself and give the folder"
                )
            _inside(member.name, archive)
            admit(size := size + member.size + _BLOCK_BYTES)
            try:
                opened.extract(member, folder, filter="data")
            except KeyError as error:
                raise tarfile.ReadError(f"{member.name!r} is a link to nothing") from error


def _name_as_meant(member: zipfile.ZipInfo) -> str:
    """PowerShell writes backslashes, and macOS writes UTF-8 without saying so."""
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF8_NAMES:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def _inside(name: str, archive: Path) -> str:
    path = PureWindowsPath(name)  # It knows both kinds of slash, and drives.
    if path.anchor or ".." in path.parts:
        raise KitError(f"{archive} holds {name!r}, which would be written outside its folder")
    return name
