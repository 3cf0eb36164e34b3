"""The one way in which anything here is timed: interleaved repeats, and their minimum."""

import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

ROUNDS = 3
TURN_SECONDS = 0.02  # Outlasts the spinning of the previous contestant's idle threads.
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


def best_times(calls: dict[str, Call], rounds: int = ROUNDS) -> dict[str, float]:
    """Least seconds of each call. A rival, any not named fasthmm, stops after RIVAL_SECONDS."""
    for _ in range(rounds):
        for name, call in calls.items():
            if name.startswith("fasthmm") or call.spent < RIVAL_SECONDS:
                end = perf_counter() + TURN_SECONDS
                while perf_counter() < end:
                    call.once()
    return {name: call.best for name, call in calls.items()}


def silence() -> None:
    """Keep messages about short fits off the screen and off the clock."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
