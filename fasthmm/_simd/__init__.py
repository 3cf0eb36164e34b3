"""Vectors, tracing and the compile cache: the tools that kernels are written with."""
