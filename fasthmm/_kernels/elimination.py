"""Removing a chain's states one by one, after Grassmann, Taksar and Heyman.

A state's chance of leaving is the sum of its transitions to others, never one less that of staying.
With no subtraction, even the smallest long-run share keeps its digits.
"""

import math
from typing import NamedTuple

from fasthmm._simd.jit import inline, kernel
from fasthmm._simd.vectors import dot
from fasthmm._typing import Array

DOWN, UP = 0, 1
_NOTHING = -(2**40)  # The exponent of a share of zero.


class Envelope(NamedTuple):
    """Where the transitions lie, with states numbered by when they are removed.

    For `first[j] <= k < j`, `entries[DOWN, base[j] + k]` is the transition from j to k, and
    `entries[UP, base[j] + k]` the transition from k to j. Removals create none outside of these.
    """

    rank: Array  # The new number of each state.
    first: Array
    base: Array
    joining: Array  # The new numbers, sorted by `first`.
    size: int


@kernel
def spread(
    envelope: Envelope, offsets: Array, targets: Array, probabilities: Array, entries: Array
) -> None:
    """Copy a matrix in compressed rows into `entries`."""
    rank, base = envelope.rank, envelope.base
    for slot in range(envelope.size):
        entries[DOWN, slot] = entries[UP, slot] = 0.0
    for source in range(len(rank)):
        for edge in range(offsets[source], offsets[source + 1]):
            i, j = rank[source], rank[targets[edge]]
            if i > j:
                entries[DOWN, base[i] + j] = probabilities[edge]
            elif i < j:
                entries[UP, base[j] + i] = probabilities[edge]


@kernel
def eliminate(
    envelope: Envelope, begin: int, end: int, entries: Array, exits: Array, front: Array
) -> None:
    """Remove the states `begin` to `end`. `front` is scratch, an integer a state.

    `exits[k]` becomes the chance that k reaches a later state before it returns, and its
    transitions up become the distribution of that state.
    """
    _, first, base, joining, _ = envelope
    down, up = entries[DOWN], entries[UP]
    n_front = n_joined = 0
    for k in range(begin, end):
        while n_joined < len(joining) and first[joining[n_joined]] <= k:
            front[n_front] = joining[n_joined]
            n_front, n_joined = n_front + 1, n_joined + 1
        leaving, n_kept = 0.0, 0
        for place in range(n_front):
            j = front[place]
            if j > k:
                front[n_kept] = j
                n_kept += 1
                low = max(first[j], first[k])
                down[base[j] + k] += dot(down, base[j] + low, up, base[k] + low, k - low)
                up[base[j] + k] += dot(down, base[k] + low, up, base[j] + low, k - low)
                leaving += up[base[j] + k]
        exits[k], n_front = leaving, n_kept
        if leaving > 0:
            for place in range(n_front):
                up[base[front[place]] + k] /= leaving


@kernel
def substitute(
    envelope: Envelope, entries: Array, exits: Array, mantissas: Array, exponents: Array
) -> None:
    """Each state's share, up to a factor for each closed class, as mantissa · 2^exponent."""
    _, first, base, _, _ = envelope
    for k in range(len(exits)):
        mantissas[k], exponents[k] = 0.0, _NOTHING
    for j in range(len(exits) - 1, -1, -1):
        if exits[j] == 0 and mantissas[j] == 0:
            mantissas[j], exponents[j] = 1.0, 0
        elif mantissas[j] > 0:
            divisor, drop = math.frexp(max(exits[j], 5e-324))
            mantissas[j], gain = math.frexp(mantissas[j] / divisor)
            exponents[j] += gain - drop
        for k in range(first[j], j):
            transition, power = math.frexp(entries[DOWN, base[j] + k])
            if transition > 0 and mantissas[j] > 0:
                top = max(exponents[k], exponents[j] + power)
                arriving = _shrunk(mantissas[j] * transition, exponents[j] + power - top)
                mantissas[k] = _shrunk(mantissas[k], exponents[k] - top) + arriving
                exponents[k] = top


@inline
def _shrunk(mantissa: float, exponent: int) -> float:
    return math.ldexp(mantissa, max(exponent, -2000))


@kernel
def normalise(rank: Array, mantissas: Array, exponents: Array, shares: Array) -> None:
    """Make `shares` the distribution over the states whose new numbers are `rank`."""
    top, whole = _NOTHING, 0.0
    for k in rank:
        top = max(top, exponents[k])
    for state, k in enumerate(rank):
        shares[state] = _shrunk(mantissas[k], exponents[k] - top)
        whole += shares[state]
    for state in range(len(rank)):
        shares[state] /= whole


@inline
def solve_poisson(envelope: Envelope, entries: Array, exits: Array, values: Array) -> None:
    """Turn r with π r = 0 into the h with (I - A) h = r that is 0 at the last state."""
    _, first, base, _, _ = envelope
    last = len(exits) - 1
    for j in range(last):
        for k in range(first[j], j):
            values[j] += entries[DOWN, base[j] + k] * values[k]
        values[j] /= exits[j]
    values[last] = 0.0
    for j in range(last, 0, -1):
        for k in range(first[j], j):
            values[k] += entries[UP, base[j] + k] * values[j]
