"""The machinery of `StudentT`: its E-step and its M-step."""
