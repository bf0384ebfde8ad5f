"""`kit.train` as a process that tests can watch, and that can be killed at a given step."""

import json
import os
import signal
import sys

from kit import cli
from kit.train import _command
from kit.training import fit
from kit.training.learner import Learner

step, seen = Learner.step, []


def watched_step(learner, shares, rate):
    if len(seen) == int(os.environ.get("DIE_AFTER", -1)):
        os.kill(os.getpid(), signal.SIGKILL)
    seen.append([len(inputs) for (inputs, _), _ in shares])
    return step(learner, shares, rate)


if __name__ == "__main__":
    Learner.step, fit.CHECKPOINT_SECONDS = watched_step, 0
    try:
        cli.run(_command)
    finally:
        print(json.dumps(seen), file=sys.stdout)
