"""Serve the readings of kit.read over HTTP."""

from collections.abc import Sequence
from typing import Annotated

import typer

from kit import NOT_A_DEVICE, cli
from kit.errors import KitError
from kit.files import PathLike
from kit.imaging.isolation import start_worker
from kit.integration.listening import LOOPBACK, Address, need_extra
from kit.parallel import tune_process
from kit.serving.study_reader import StudyReader

TOKEN_VARIABLE = "CXRKIT_TOKEN"
_PORT = 8000


def serve(
    port: int = _PORT,
    host: str = LOOPBACK,
    token: str | None = None,
    models: Sequence[PathLike] = (),
) -> None:
    """Runs until it is interrupted. The arguments are the command's."""
    need_extra("serve")
    from kit.integration import http

    address, token = Address.of(host, port), (token or "").strip()
    if not address.is_loopback and not token:
        raise KitError(f"other machines can reach {address}, so set a token in {TOKEN_VARIABLE}")
    if not (token.isascii() and token.isprintable()):
        raise KitError("a token is made of ASCII letters, digits and signs")
    start_worker()
    app = http.make_app(StudyReader(models), token, host)
    with http.listen(address) as listener:
        address = address._replace(port=listener.getsockname()[1])
        cli.log.info("The service is listening on http://%s. %s", address, NOT_A_DEVICE)
        http.run(app, listener)


def _command(
    port: cli.Port = _PORT,
    host: cli.Host = LOOPBACK,
    token: Annotated[
        str | None,
        typer.Option(
            envvar=TOKEN_VARIABLE,
            help=f"What callers must send. Prefer {TOKEN_VARIABLE}, which other users cannot see.",
        ),
    ] = None,
    model: cli.AdditionalModels = None,
) -> None:
    """POST /v1/read takes `files` and a `report`, and gives what `kit.read --json` prints."""
    tune_process()
    serve(port, host, token, model or ())


if __name__ == "__main__":
    cli.run(_command)
