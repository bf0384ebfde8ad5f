"""Archives of data, unpacked once."""

import logging
import shutil
import tarfile
import zipfile
from pathlib import Path

from kit.errors import KitError
from kit.files import fingerprint, replacing

log = logging.getLogger(__name__)

UNPACKED = Path("runs/unpacked")

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz")


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(_ARCHIVES)


def unpack(archive: Path) -> Path:
    facts = archive.stat()
    folder = UNPACKED / fingerprint(archive.resolve(), facts.st_size, facts.st_mtime_ns)
    if not folder.exists():
        log.info("Unpacking %s into %s", archive.name, folder)
        try:
            with replacing(folder) as partial:
                partial.mkdir()
                if zipfile.is_zipfile(archive):
                    shutil.unpack_archive(archive, partial, "zip")
                else:
                    shutil.unpack_archive(archive, partial, "tar", filter="data")
        except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
            raise KitError(f"cannot unpack {archive}: {error}") from error
    return folder
