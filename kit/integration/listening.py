"""What the two services share: their libraries, where they listen, and what they may log."""

import ipaddress
import logging
import socket
import traceback
from importlib.util import find_spec
from typing import NamedTuple

from kit.errors import KitError

LOOPBACK = "127.0.0.1"

_EXTRAS = {"node": ("pynetdicom",), "serve": ("fastapi", "uvicorn", "python_multipart")}


class Address(NamedTuple):
    ip: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        """The name is looked up once, so that what is judged is what is listened on."""
        if not 0 <= port < 2**16:
            raise KitError(f"a port is a number up to 65535, not {port}")
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise KitError(f"{host!r} is no address or name of this machine") from error
        return cls(str(min(found)[4][0]), port)  # IPv4 first.

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


def need_extra(name: str) -> None:
    if missing := [library for library in _EXTRAS[name] if not find_spec(library)]:
        remedy = f'pip install ".[{name}]"'
        raise KitError(f"kit.{name} needs {', '.join(missing)}; in the kit's folder, run: {remedy}")


def silence(*libraries: str) -> None:
    """Their logs quote UIDs, header values, URLs and uploads."""
    for name in libraries:
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [logging.NullHandler()], False


def without_values(error: BaseException) -> str:
    """An error's kind and place. Its message may quote a header or a file's name."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    return " in ".join((type(error).__name__, *(f"{f.filename}:{f.lineno}" for f in frames)))
