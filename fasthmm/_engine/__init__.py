"""Schedules the kernels: lanes, chunks, threads and memory. It knows no emission family."""

from fasthmm._engine.algorithms import (
    Expectations,
    ImpossibleSequence,
    decode,
    expect,
    filter_states,
    require_possible,
    score,
    smooth,
)
from fasthmm._engine.chains import ConstantChain, Stack, VaryingChain
from fasthmm._engine.problem import (
    Chain,
    Likelihoods,
    Problem,
    Statistics,
    Table,
    Wrapped,
    add_statistics,
)
from fasthmm._engine.tables import log_densities, scan_logs, weighted_statistics
from fasthmm._engine.window import Window

__all__ = [
    "Chain",
    "ConstantChain",
    "Expectations",
    "ImpossibleSequence",
    "Likelihoods",
    "Problem",
    "Stack",
    "Statistics",
    "Table",
    "VaryingChain",
    "Window",
    "Wrapped",
    "add_statistics",
    "decode",
    "expect",
    "filter_states",
    "log_densities",
    "require_possible",
    "scan_logs",
    "score",
    "smooth",
    "weighted_statistics",
]
