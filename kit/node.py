"""Be a DICOM node: receive films, and send their results to an archive."""

import math
import signal
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from kit import NOT_A_DEVICE, cli, outputs
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.isolation import start_worker
from kit.integration.listening import (
    LOOPBACK,
    Address,
    need_extra,
    without_values,
)
from kit.integration.spool import Spool
from kit.parallel import tune_process
from kit.serving.study_reader import StudyReader

_PORT, _WAIT_SECONDS, _SPOOL_GB = 11112, 10.0, 20.0


def node(
    send_to: str,
    spool: PathLike,
    port: int = _PORT,
    wait: float = _WAIT_SECONDS,
    host: str = LOOPBACK,
    allow: Sequence[str] = (),
    spool_gb: float = _SPOOL_GB,
    models: Sequence[PathLike] = (),
    stop: threading.Event | None = None,
) -> None:
    """Runs until `stop` is set. The other arguments are the command's."""
    need_extra("node")
    from kit.integration.dicom_node import TITLE, Caller, Forwarder, Peer, receiving

    address, peer = Address.of(host, port), Peer.parse(send_to)
    callers = [Caller.parse(text) for text in ([allow] if isinstance(allow, str) else allow)]
    if not address.is_loopback and not callers:
        raise KitError(
            f"other machines can reach {address}, so name each that may call: --allow TITLE@ADDRESS"
        )
    if not (0 <= wait < math.inf and 0 < spool_gb < math.inf):
        raise KitError(f"--wait is 0 or more and --spool-gb above 0, not {wait} and {spool_gb}")
    outputs.check([outputs.Output(spool, outputs.Kind.FOLDER)], ())
    with closing(Spool(Path(spool), wait, round(spool_gb * 1e9))) as films:
        start_worker()
        forwarder = Forwarder(films, StudyReader(models), peer)
        with receiving(address, films, callers) as address:
            cli.log.info(
                "%s is listening on %s, and sends to %s. Studies in the spool: %d. %s",
                *(TITLE, address, peer, len(films), NOT_A_DEVICE),
            )
            forwarder.run(stop or threading.Event())


def _command(
    send_to: Annotated[str, typer.Option(help="The archive, as TITLE@HOST:PORT.")],
    spool: Annotated[Path, typer.Option(help="A folder for films whose results are not yet in.")],
    port: cli.Port = _PORT,
    wait: Annotated[
        float, typer.Option(help="Read a study when no file has come for this many seconds.")
    ] = _WAIT_SECONDS,
    host: cli.Host = LOOPBACK,
    allow: Annotated[
        list[str] | None, typer.Option(help="A caller, as TITLE or TITLE@ADDRESS. May be repeated.")
    ] = None,
    spool_gb: Annotated[float, typer.Option(help="The most that the spool may hold.")] = _SPOOL_GB,
    model: cli.AdditionalModels = None,
) -> None:
    """Receive CR and DX films as CXRKIT, and send a capture and a report for each study."""
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # On a thread, since the signal may come while this one holds the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    threading.excepthook = lambda failure: cli.log.warning(
        "An association failed: %s.", without_values(failure.exc_value or Exception())
    )
    tune_process()
    node(send_to, spool, port, wait, host, allow or (), spool_gb, model or (), stop)


if __name__ == "__main__":
    cli.run(_command)
