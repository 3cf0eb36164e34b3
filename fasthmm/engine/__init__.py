"""Schedules the kernels: lanes, chunks, threads and memory. It knows no emission family."""

from fasthmm.engine.algorithms import (
    Expectations,
    ImpossibleSequence,
    decode,
    expect,
    filter_states,
    require_possible,
    score,
    smooth,
)
from fasthmm.engine.chains import ConstantChain, Stack, VaryingChain
from fasthmm.engine.problem import (
    Chain,
    Frames,
    Problem,
    Statistics,
    Table,
    Wrapped,
    add_statistics,
)
from fasthmm.engine.tables import log_densities, scan_logs, weighted_statistics
from fasthmm.engine.window import Window

__all__ = [
    "Chain",
    "ConstantChain",
    "Expectations",
    "Frames",
    "ImpossibleSequence",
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
