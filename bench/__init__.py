"""Benchmarks. Each bench_*.py file is a part; conftest.py says how to add one."""
