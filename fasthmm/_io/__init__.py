"""Saving a model to a file, and loading it. Nothing that a file names is imported or run."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fasthmm._io import container, validation
from fasthmm._io.registry import Registry, UnknownNameError
from fasthmm._io.values import Decoder, Encoder

# What values of the wrong type, size or depth set off.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def save(model: Any, path: str | os.PathLike[str]) -> None:
    encoder = Encoder()
    try:
        document = json.dumps(encoder.encode(model, "model"), allow_nan=False).encode()
    except RecursionError:
        raise ValueError("cannot save a model that contains itself") from None
    _rebuild(document, encoder.arrays, encoder.registry)  # Never write what would not load.
    container.write(Path(path), document, encoder.arrays)


def load(path: str | os.PathLike[str], classes: Iterable[type]) -> Any:
    """The model that `save` wrote. It may use only `classes`."""
    registry = Registry(classes)
    document, arrays = container.read(Path(path))
    try:
        return _rebuild(document, arrays, registry)
    except UnknownNameError as error:
        raise ValueError(f"{path} {error}") from None
    except _MALFORMED as error:
        raise ValueError(f"{path} is corrupt: {error}") from error


def _rebuild(document: bytes, arrays: bytes | bytearray, registry: Registry) -> Any:
    return validation.checked_model(Decoder(arrays, registry).decode(json.loads(document)))
