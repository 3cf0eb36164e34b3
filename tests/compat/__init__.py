"""hmmlearn's own tests, run against fasthmm: `python -m tests.compat [pytest options]`."""
