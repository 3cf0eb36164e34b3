"""Questions to a model beyond scoring and decoding, one to a file."""
