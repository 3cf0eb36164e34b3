"""The machinery of `Autoregressive`: its E-step, its M-step, and both for Hamilton's form."""
