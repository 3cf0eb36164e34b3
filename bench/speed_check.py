"""Fail if the working tree is slower than the baseline commit, timed in turns on this machine."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from bench import baseline

LIMIT = 1.25  # Far enough below 1.3 that noise does not hide a slowdown of that size.
SUSPECT = 1.15
# For each attempt, the least and the most rounds of a cell, and the seconds in which to do more.
ATTEMPTS = [(3, 9, 1.0), (7, 25, 3.0), (7, 25, 3.0)]


class Worker:
    """A process that times cells with the fasthmm in `root`."""

    def __init__(self, root: Path, *options: str) -> None:
        # Idle BLAS threads would spin during the other side's turn. Cells set their own `n_jobs`.
        settings = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        self.root = root
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("speed_cells.py"), root, *options],
            env=os.environ | settings | {"PYTHONPATH": str(root)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, action: str, argument: Any = None) -> None:
        print(json.dumps([action, argument]), file=self.process.stdin, flush=True)

    def receive(self) -> Any:
        if not (line := self.process.stdout.readline()):
            sys.exit(f"The worker for {self.root} ended with status {self.process.wait()}")
        return json.loads(line)

    def ask(self, action: str, argument: Any = None) -> Any:
        self.send(action, argument)
        return self.receive()


@contextmanager
def workers(old_root: Path, options: list[str]) -> Iterator[tuple[Worker, Worker]]:
    pair = Worker(old_root), Worker(baseline.ROOT, *options)
    try:
        yield pair
    finally:
        for worker in pair:
            with worker.process:
                worker.process.kill()


def build(old: Worker, new: Worker, names: list[str]) -> list[str]:
    """Have both sides compile at once. Returns the cells that both can run."""
    old.send("build", names)
    if broken := new.ask("build", names):
        sys.exit("\n".join(f"The working tree cannot run {n}:\n{e}" for n, e in broken.items()))
    for name, error in (lacking := old.receive()).items():
        print(f"{name:54} new: the baseline gives {error.splitlines()[-1]}")
    if len(lacking) == len(names):
        sys.exit("The baseline can run none of the cells")
    return [name for name in names if name not in lacking]


def take_turns(
    old: Worker, new: Worker, name: str, least: int, most: int, seconds: float
) -> list[tuple[float, float]]:
    """Pairs of times, each taken within a moment, so that a busy spell slows both alike."""
    pairs, end = [], perf_counter() + seconds
    while len(pairs) < least or (len(pairs) < most and perf_counter() < end):
        order = (new, old) if len(pairs) % 2 else (old, new)
        times = {worker: worker.ask("time", name) for worker in order}
        pairs.append((times[old], times[new]))
    return pairs


def slow_cells(start: Callable[[], Any], pattern: str) -> dict[str, float]:
    """The cells whose median ratio is over the limit, when all attempts have been pooled.

    Each attempt has new processes, since the luck of a memory layout lasts as long as a process.
    """
    pairs: dict[str, list[tuple[float, float]]] = {}
    suspects: dict[str, float] = {}
    for rounds in ATTEMPTS:
        with start() as (old, new):
            names = list(suspects) or [name for name in new.ask("list") if pattern in name]
            if not names:
                sys.exit(f"No cell has {pattern!r} in its name")
            names, suspects = build(old, new, names), {}
            print(f"{'Again:' if pairs else '':54} {'baseline':>12} {'now':>12}")
            for name in names:
                pairs.setdefault(name, []).extend(take_turns(old, new, name, *rounds))
                ratio = median(now / before for before, now in pairs[name])
                if ratio > SUSPECT:
                    suspects[name] = ratio
                times = (f"{1e3 * median(side):9.3f} ms" for side in zip(*pairs[name], strict=True))
                print(f"{name:54}", *times, f"{ratio:5.2f}×", "?" * (name in suspects), flush=True)
        if not suspects:
            break
    return {name: ratio for name, ratio in suspects.items() if ratio > LIMIT}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="TEXT", help="only the cells with this in their names")
    add("--against", metavar="COMMIT", help="compare with this commit, this once")
    add("--set-baseline", metavar="COMMIT", help=f"write {baseline.RECORD}, and time nothing")
    add("--allow-missing", action="store_true", help="warn, and pass, if there is no baseline")
    add("--slow-down", choices=["forward", "fit"], help="try the check: slow this, and it fails")
    add("--by", type=float, default=1.4, metavar="FACTOR", help="for --slow-down (default: 1.4)")
    options = parser.parse_args()
    if options.set_baseline:
        return baseline.record(options.set_baseline)
    if options.against:
        tree, found = baseline.tree_of(options.against), f"The baseline is {options.against}."
    else:
        tree, found = baseline.find()
    if tree is None:
        print(found, file=sys.stderr)
        sys.exit(not options.allow_missing)
    print(found, "Both sides first compile what they have not cached.", sep="\n", flush=True)
    root = baseline.unpack(tree)
    handicap = ["--slow-down", options.slow_down, str(options.by)] if options.slow_down else []
    if slow := slow_cells(lambda: workers(root, handicap), options.k):
        lines = "".join(f"\n  {ratio:.2f}×  {name}" for name, ratio in slow.items())
        sys.exit(f"{found}\nThese cells take over {LIMIT} times as long:{lines}")
    print(f"{found}\nNo cell takes over {LIMIT} times as long.")


if __name__ == "__main__":
    main()
