"""The one way in which anything here is timed: interleaved repeats, and their minimum."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, process_time, sleep
from typing import Any

ROUNDS = 3
TURN_SECONDS = 0.02
RIVAL_SECONDS = 0.3


@dataclass
class Call:
    """Work to time. Only `run` is on the clock, and its time is multiplied by `scale`."""

    run: Callable[[], Any]
    reset: Callable[[], Any] = lambda: None
    read: Callable[[Any], Any] = lambda result: result
    scale: float = 1.0
    best: float = math.inf
    spent: float = 0.0

    def once(self) -> Any:
        self.reset()
        start = perf_counter()
        result = self.run()
        elapsed = perf_counter() - start
        self.best = min(self.best, elapsed * self.scale)
        self.spent += elapsed
        return result

    def answer(self) -> Any:
        return self.read(self.once())


def wait_for_quiet(pause: float = 0.002, most_pauses: int = 200) -> None:
    """The idle threads of some libraries spin for a while, on a core that the next one needs."""
    for _ in range(most_pauses):
        before = process_time()
        sleep(pause)
        if process_time() - before < pause / 4:
            return


def best_times(calls: dict[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Least seconds of each call. A rival, any not named fasthmm, stops after RIVAL_SECONDS."""
    for _ in range(rounds):
        for name, call in calls.items():
            if name.startswith("fasthmm") or call.spent < RIVAL_SECONDS:
                wait_for_quiet()
                end = perf_counter() + TURN_SECONDS
                while perf_counter() < end:
                    call.once()
    return {name: call.best for name, call in calls.items()}


def silence() -> None:
    """Keep messages about short fits off the screen and off the clock."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
