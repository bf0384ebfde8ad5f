"""`python -m benchmarks.services`: the same studies through kit.read, kit.serve and kit.node.

The clients and the archive run on this machine too, on loopback, and take their share of its cores.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Annotated

import pandas as pd
import psutil
import pydicom
import typer
from pynetdicom import AE, AllStoragePresentationContexts, _config, evt

from benchmarks.inputs import Inputs
from benchmarks.measure import HERE, Row, kit_command, record, resident_bytes
from kit.errors import KitError

CLIENTS = (1, 8)
_DISTINCT_FILMS = 4
_MOST_FOR_COMMAND = 500  # It only gives the pace to compare with.
_STALL_SECONDS = 75  # Longer than the node waits for an answer.


def main(
    data: Annotated[Path | None, typer.Option(help="Chest films; else the sample film.")] = None,
    studies: Annotated[int, typer.Option(min=10, help="Of one film each, 13 MB on average.")] = 500,
    jpeg2000: Annotated[bool, typer.Option(help="Else the films are uncompressed.")] = False,
    small: Annotated[bool, typer.Option(help="Films of 256 px, so that many fit on disk.")] = False,
    clients: Annotated[
        list[int] | None, typer.Option(min=1, help="At one time; 1 and 8. May be repeated.")
    ] = None,
    out: Path = HERE / "services.json",
) -> None:
    """Needs dcmtk's storescu, and twice the films' size on disk."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = Inputs([data] if data else [], folder)
        count = _DISTINCT_FILMS
        films = inputs.export(count)[0] if small else inputs.dicom(count, jpeg2000)
        files = _write_studies(films, studies)
        os.sync()  # Else the first job shares the machine with the writing.
        some = files[:_MOST_FOR_COMMAND]
        rows = [_read("read", some), _read("read --dicom", some, "--dicom", folder / "results")]
        rows.append(_on_one_core(lambda: _read("read, one core", some[: max(10, len(some) // 5)])))
        rates = {row["job"]: row["per_second"] for row in rows}
        rows += [_serve(files, each) for each in clients or CLIENTS]
        rows += [_node(files, each, folder / f"spool{each}") for each in clients or CLIENTS]
    for row in rows[len(rates) :]:
        own = {"serve": "read, one core" if row["clients"] == 1 else "", "node": "read --dicom"}
        for job in filter(None, ("read", own[row["job"]])):
            row[f"% of {job}"] = round(100 * row["per_second"] / rates[job])
    kind = f"small, {studies}" if small else "jpeg2000" if jpeg2000 else "uncompressed"
    record(out, kind, rows, [data] if data else [])
    print(pd.DataFrame(rows, dtype=object).fillna("").to_string(index=False))
    raise typer.Exit(any(row["lost"] for row in rows))


def _write_studies(films: Path, count: int) -> list[Path]:
    sources = [pydicom.dcmread(path) for path in sorted(films.iterdir())]
    files = [films.parent / f"study{number}.dcm" for number in range(count)]
    for number, path in enumerate(files):
        film = sources[number % len(sources)]
        film.PatientID, film.StudyInstanceUID = f"P{number}", pydicom.uid.generate_uid()
        film.SeriesInstanceUID = pydicom.uid.generate_uid()
        film.SOPInstanceUID = pydicom.uid.generate_uid()
        film.save_as(path, enforce_file_format=True)
    return files


def _read(job: str, files: list[Path], *options: object) -> Row:
    """Less the time of a run on the first file, since the services too are timed once started."""

    def run(chosen: list[Path]) -> tuple[float, float, str]:
        before = sum(os.times()[2:4])
        seconds, _, output = kit_command("read", *chosen, "--json", *options)
        return seconds, sum(os.times()[2:4]) - before, output

    (start, start_cpu, _), (seconds, cpu, output) = run(files[:1]), run(files)
    done = sum(json.loads(line)["status"] == "ok" for line in output.splitlines())
    return {
        "job": job,
        "studies": len(files),
        "lost": len(files) - done,
        "per_second": round((len(files) - 1) / (seconds - start), 1),
        "cpu_ms": round(1000 * (cpu - start_cpu) / (len(files) - 1)),
    }


def _on_one_core(job: Callable[[], Row]) -> Row:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        return job()
    finally:
        os.sched_setaffinity(0, cores)


class _Service:
    """A running service, and its memory as each study is done."""

    def __init__(self, pid: int, port: int) -> None:
        self.port, self._process = port, psutil.Process(pid)
        self.megabytes: list[float] = []
        self._began, self._cpu = time.perf_counter(), self._cpu_seconds()
        self._ended, self._latest, self._lock = self._began, 0.0, threading.Lock()

    def count(self) -> None:
        with self._lock:
            self._ended = time.perf_counter()
            if len(self.megabytes) % 5 == 0:  # Finding the workers takes a few ms.
                self._latest = resident_bytes(self._process.pid) / 1e6
            self.megabytes.append(self._latest)

    def has_stalled(self) -> bool:
        return time.perf_counter() > self._ended + _STALL_SECONDS

    def row(self, job: str, clients: int, studies: int) -> Row:
        done = len(self.megabytes)
        quarters = (self.megabytes[at * done // 4 : (at + 1) * done // 4] for at in range(4))
        return {
            "job": job,
            "clients": clients,
            "studies": studies,
            "lost": studies - done,
            "per_second": round(done / max(self._ended - self._began, 1e-9), 1),
            "cpu_ms": round(1000 * (self._cpu_seconds() - self._cpu) / studies),
            "peak_mb_by_quarter": [round(max(quarter, default=0)) for quarter in quarters],
        }

    def _cpu_seconds(self) -> float:
        return sum(sum(p.cpu_times()[:2]) for p in (self._process, *self._process.children(True)))


@contextmanager
def _started(name: str, *options: object) -> Iterator[_Service]:
    line = [sys.executable, "-m", f"kit.{name}", "--port", "0", *map(str, options)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(line, stderr=log, cwd=HERE.parent) as process,
    ):
        try:
            while not (found := re.search(r"on \S+:(\d+)", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise KitError(f"kit.{name} did not start: {said}")
                time.sleep(0.05)
            yield _Service(process.pid, int(found[1]))
        finally:
            process.terminate()
            usual = re.compile(r"listening on|^Files: |accepted\.$")
            for said in filterfalse(usual.search, Path(log.name).read_text().splitlines()):
                print(f"kit.{name}: {said}", file=sys.stderr)


def _serve(files: list[Path], clients: int) -> Row:
    """Each client posts a study, and waits for its answer."""

    def post(share: list[Path]) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", service.port)) as connection:
            for path in share:
                part = f'Content-Disposition: form-data; name="files"; filename="{path.name}"'
                mark = "0123456789abcdef" * 2
                head, tail = f"--{mark}\r\n{part}\r\n\r\n".encode(), f"\r\n--{mark}--\r\n".encode()
                connection.putrequest("POST", "/v1/read")
                connection.putheader("Content-Type", f"multipart/form-data; boundary={mark}")
                connection.putheader("Content-Length", str(len(head + tail) + path.stat().st_size))
                connection.endheaders(head)
                with path.open("rb") as file:
                    connection.sock.sendfile(file)
                connection.send(tail)
                response = connection.getresponse()
                answer = json.load(response)
                if response.status == 200 and [s["path"] for s in answer] == [path.name]:
                    service.count()

    with _started("serve") as service, ThreadPoolExecutor(clients) as pool:
        list(pool.map(post, (files[at::clients] for at in range(clients))))
        return service.row("serve", clients, len(files))


def _node(files: list[Path], clients: int, spool: Path) -> Row:
    """Each client is a storescu. A study is done when the archive has both its results."""
    classes: dict[str, list[str]] = {}

    def store(event: evt.Event) -> int:
        received = classes.setdefault(event.dataset.StudyInstanceUID, [])
        received.append(event.request.AffectedSOPClassUID)
        if len(set(received)) == len(received) == 2:
            service.count()
        return 0

    _config.LOG_HANDLER_LEVEL = "none"
    archive = AE("ARCHIVE")
    archive.supported_contexts, archive.maximum_pdu_size = AllStoragePresentationContexts, 2**17
    for context in archive.supported_contexts:
        context.transfer_syntax = [pydicom.uid.ExplicitVRLittleEndian]
    server = archive.start_server(("127.0.0.1", 0), False, evt_handlers=[(evt.EVT_C_STORE, store)])
    target = f"ARCHIVE@127.0.0.1:{server.server_address[1]}"
    try:
        with _started("node", "--send-to", target, "--spool", spool, "--wait", 0) as service:
            line = ["storescu", "-aec", "CXRKIT", "-R", "-xv", "127.0.0.1", str(service.port)]
            if not pydicom.dcmread(files[0]).file_meta.TransferSyntaxUID.is_compressed:
                line.remove("-xv")
            senders = [subprocess.Popen([*line, *files[at::clients]]) for at in range(clients)]
            for sender in senders:
                sender.wait()
            while any(spool.glob("*.dcm")) and not service.has_stalled():
                time.sleep(0.2)
            copies = sum(len(received) - len(set(received)) for received in classes.values())
            return service.row("node", clients, len(files)) | {"copies": copies}
    finally:
        archive.shutdown()


if __name__ == "__main__":
    typer.run(main)
