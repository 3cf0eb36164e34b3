"""Schedules the kernels: lanes, seams, threads and memory. It knows no emission family."""

from fasthmm.engine.chains import Chain, ConstantChain, VaryingChain
from fasthmm.engine.decoding import decode
from fasthmm.engine.filtering import filter_states, score
from fasthmm.engine.impossible import ImpossibleSequence, require_possible
from fasthmm.engine.problem import Frames, Problem, Statistics, Table, Wrapped, add_statistics
from fasthmm.engine.smoothing import Expectations, expect, smooth
from fasthmm.engine.stack import Stack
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
