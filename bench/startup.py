"""The time of a whole small script, from the interpreter's start to its exit."""

import compileall
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import fasthmm
from bench.timing import Call

SCRIPT = """
import numpy as np
from {library} import hmm
X = np.random.default_rng(0).normal(np.repeat([0, 4, 0], 100))[:, None]
assert len(hmm.GaussianHMM(2, random_state=0).fit(X).predict(X)) == 300
"""


def script_times(rounds: int = 3) -> Iterator[tuple[str, dict[str, float]]]:
    """Seconds of both libraries on the first run ever, and then with the compiled code cached."""
    # An installer compiles the bytecode, as it did hmmlearn's.
    compileall.compile_dir(Path(fasthmm.__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory() as cache:

        def call(library: str) -> Call:
            command = [sys.executable, "-c", SCRIPT.format(library=library)]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            return Call(lambda: subprocess.run(command, env=environment, check=True))

        cold, warm, theirs = call("fasthmm"), call("fasthmm"), call("hmmlearn")
        cold.once()
        for _ in range(rounds):
            warm.once()
            theirs.once()
    yield "script, cold cache", {"fasthmm": cold.best, "hmmlearn": theirs.best}
    yield "script, warm cache", {"fasthmm": warm.best, "hmmlearn": theirs.best}
