"""Score, decode and fit a Dask bag of sequences. Dask schedules; the usual engine computes."""

from fasthmm._distributed.calls import predict, read, score

__all__ = ["predict", "read", "score"]
