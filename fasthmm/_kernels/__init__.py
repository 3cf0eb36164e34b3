"""Compiled code. It knows no emission family and no estimator, and checks no bounds."""
