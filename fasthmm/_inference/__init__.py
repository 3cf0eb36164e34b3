"""Inference beyond scoring and decoding: array functions, streams, forecasts, paths, residuals."""
