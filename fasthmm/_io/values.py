"""Values as JSON, with the bytes of arrays set apart. docs/saving.md lists the tags."""

import math
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from fasthmm._io import generators, matrices, objects, records, validation
from fasthmm._io.registry import Registry

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_SPANS: dict[str, Any] = {"range": range, "slice": slice}
_ARRAYS = (np.ndarray, np.memmap, np.matrix)
_PLAIN_DTYPE = re.compile(r"[<>|][biufcSUMm][1-9]\d*(\[\w+\])?")


class Encoder:
    def __init__(self) -> None:
        self.arrays, self.registry = bytearray(), Registry(())

    def encode(self, value: Any, where: str) -> Any:
        """Types are matched exactly, since a subclass would come back as its base."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is list:
            return self._items(value, where)
        if kind in _COLLECTIONS.values():
            return {kind.__name__: self._items(value, where)}
        if kind in _SPANS.values():
            return {kind.__name__: self._items([value.start, value.stop, value.step], where)}
        if kind is deque:
            return {"deque": [self._items(value, where), value.maxlen]}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is dict:
            pairs = value.items()
            return {"dict": [self._items(pair, f"{where}[{pair[0]!r}]") for pair in pairs]}
        if kind in _ARRAYS:
            return {"array": self._array(np.asarray(value), where)}
        if isinstance(value, np.generic):
            return {"scalar": self._array(np.asarray(value), where)}
        if kind in matrices.KINDS:
            return {"sparse": self._named(matrices.take_apart(value), where)}
        if kind in generators.KINDS:
            return {"random": self._named(generators.take_apart(value), where)}
        if kind in records.KINDS:
            return {"record": self._named(records.take_apart(value), where)}
        if objects.is_object(kind):
            sections = objects.take_apart(value)
            named = {section: self._named(held, where) for section, held in sections.items()}
            return {"object": self.registry.describe(kind) | named}
        raise ValueError(
            f"cannot save {where}, of type {kind.__name__}: a file holds only numbers, text, "
            "NumPy arrays, their containers and parts of models"
        )

    def _items(self, items: Iterable[Any], where: str) -> list[Any]:
        return [self.encode(item, where) for item in items]

    def _named(self, values: dict[str, Any], where: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in values.items()}

    def _array(self, array: np.ndarray, where: str) -> dict[str, Any]:
        if array.dtype.kind == "O":
            return {"shape": array.shape, "items": self._items(array.flat, where)}
        if not _PLAIN_DTYPE.fullmatch(array.dtype.str):
            raise ValueError(f"cannot save {where}, an array of dtype {array.dtype}")
        offset = len(self.arrays)
        self.arrays += array.tobytes()
        return {"shape": array.shape, "dtype": array.dtype.str, "offset": offset}


class Decoder:
    def __init__(self, arrays: bytes | bytearray, registry: Registry) -> None:
        self.arrays, self.registry = arrays, registry
        self.end = 0  # Arrays may not overlap, or a small file could fill all memory.

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, body),) = node.items()
        match tag:
            case "float":
                return float(body)
            case "tuple" | "set" | "frozenset":
                return _COLLECTIONS[tag](self._items(body))
            case "range" | "slice":
                return _SPANS[tag](*self._items(body))
            case "deque":
                return deque(self._items(body[0]), body[1])
            case "bytes":
                return bytes.fromhex(body)
            case "dict":
                return dict(self._items(pair) for pair in body)  # type: ignore[misc]
            case "array":
                return self._array(**body)
            case "scalar":
                return self._array(**body)[()]
            case "sparse":
                return matrices.put_together(**self._named(body))
            case "random":
                return generators.put_together(**self._named(body))
            case "record":
                return validation.checked_record(records.put_together(**self._named(body)))
            case "object":
                kind = self.registry.find(body.pop("class"), body.pop("builtin"))
                sections = {section: self._named(held) for section, held in body.items()}
                return validation.checked_object(kind, sections)
        raise ValueError(f"it has the unknown tag {tag!r:.50}")

    def _items(self, nodes: list[Any]) -> list[Any]:
        return [self.decode(node) for node in nodes]

    def _named(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def _array(
        self, shape: list[int], dtype: str = "", offset: int = 0, items: Any = None
    ) -> np.ndarray:
        if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
            raise ValueError(f"an array claims the shape {shape!r:.100}")
        if items is not None:
            return np.fromiter(self._items(items), object, len(items)).reshape(shape)
        if not _PLAIN_DTYPE.fullmatch(dtype):
            raise ValueError(f"an array claims the dtype {dtype!r:.50}")
        count = math.prod(shape)
        end = offset + count * np.dtype(dtype).itemsize
        if offset < self.end or end > len(self.arrays):
            raise ValueError(f"an array of shape {shape} claims bytes that are not its own")
        self.end = end
        return np.frombuffer(self.arrays, dtype, count, offset).reshape(shape).copy()
