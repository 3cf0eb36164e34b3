"""Results and errors of partitions, which do not know where in the bag they lie."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from dask.sizeof import sizeof

from fasthmm._engine import ImpossibleSequence

# The ways in which a message about a list of sequences names a place in it.
_PLACE = re.compile(
    r"(?<= at )row (?P<row>\d+), (?P<column>column .+?)"
    r"(?: \(row (?P<step>\d+) of sequence (?P<sequence>\d+)\)|(?=$|\. ))"
    r"|(?<!['\"])\b(?:sequence (?P<named>\d+)(?: of X)?|X\[(?P<indexed>\d+)\])"
    r"| \(row \d+ of the data\)"
)

# From a sequence's position in a list, and a row of it, to its place in the bag and its row there.
Locate = Callable[[int, int], tuple[int | str, int]]


def relocated(error: ValueError, locate: Locate, otherwise: str = "") -> ValueError:
    """`error` with its places counted in the bag, or with `otherwise` if it names none."""

    def rewrite(match: re.Match[str]) -> str:
        if match["column"]:
            index, row = locate(int(match["sequence"] or 0), int(match["step"] or match["row"]))
            return f"row {row}, {match['column']} of sequence {index}"
        position = match["named"] or match["indexed"]
        return f"sequence {locate(int(position), 0)[0]}" if position else ""

    message, n_places = _PLACE.subn(rewrite, str(error))
    kind = ImpossibleSequence if isinstance(error, ImpossibleSequence) else ValueError
    return kind(message if n_places else message + otherwise)


class Fault(NamedTuple):
    error: ValueError
    sequences: range  # Of its partition, counted from the first of the outcome that holds it.


class Outcome:
    """What work on consecutive sequences came to: None if there were none, a value or a fault.

    A fault travels as a value, so that the first in the bag is raised, with the right index.
    """

    def __init__(self, n_sequences: int, value: Any = None, fault: Fault | None = None) -> None:
        self.n_sequences, self.value, self.fault = n_sequences, value, fault

    def __len__(self) -> int:
        return self.n_sequences

    def __sizeof__(self) -> int:
        """Dask weighs this when it decides whether to move data to another worker."""
        return sizeof(self.value)

    def then(self, work: Callable[[Any], Any]) -> "Outcome":
        if self.fault or not self.n_sequences:
            return Outcome(self.n_sequences, None, self.fault)
        try:
            return Outcome(self.n_sequences, work(self.value))
        except ValueError as error:
            return Outcome(self.n_sequences, None, Fault(error, range(self.n_sequences)))

    def result(self, within: str = "") -> Any:
        """The value. A fault is raised, with `within` after the index of each sequence."""
        if self.fault is None:
            return self.value
        error, sequences = self.fault
        first, last = sequences[0], sequences[-1]
        where = f"sequence {first}" if first == last else f"sequences {first} to {last}"
        raise relocated(
            error,
            lambda position, row: (f"{first + position}{within}", row),
            f" (in {where}{within})",
        ) from error.__cause__


def joined(add: Callable[[list[Any]], Any], *outcomes: Outcome) -> Outcome:
    """The outcome of neighbours together: their first fault, or `add` of their values."""
    n_sequences, n_before = sum(map(len, outcomes)), 0
    for outcome in outcomes:
        if outcome.fault:
            error, own = outcome.fault
            shifted = range(n_before + own.start, n_before + own.stop)
            return Outcome(n_sequences, None, Fault(error, shifted))
        n_before += len(outcome)
    values = [outcome.value for outcome in outcomes if len(outcome)]
    return Outcome(n_sequences, add(values) if values else None)
