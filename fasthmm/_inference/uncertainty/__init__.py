"""Standard errors and intervals, for any model whose parts have a `q_function`."""
