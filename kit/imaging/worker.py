"""The process that `isolation` starts. It answers calls until its parent closes the pipe."""

import faulthandler
import os
import pickle
import sys
from contextlib import suppress

MAX_MEMORY_BYTES = 2**31


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a codec prints must not pass for an answer.
    with suppress(ImportError, ValueError):  # Not on Windows, nor under a lower cap.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A dump would hold the header.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    # pydicom imports it, if it can, only to download test files.
    sys.modules["requests"] = None  # type: ignore[assignment]
    import kit.imaging.dicom
    import kit.imaging.reader  # noqa: F401

    answer: object = "ready"
    while True:
        pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        faulthandler.cancel_dump_traceback_later()
        function, arguments, seconds = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(2 * seconds, exit=True)  # Ends a hung orphan.
        try:
            answer = function(*arguments)
        except Exception as error:
            answer = error


if __name__ == "__main__":
    serve()
