"""Values as JSON, with the bytes of arrays set apart. docs/saving.md lists the tags."""

import math
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Generator, Philox, RandomState
from scipy import sparse

from fasthmm._io import objects, records, validation
from fasthmm._io.registry import Registry

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_SPANS: dict[str, Any] = {"range": range, "slice": slice}
_ARRAYS = (np.ndarray, np.memmap, np.matrix)
_PLAIN_DTYPE = re.compile(r"[<>|][biufcSUMm][1-9]\d*(\[\w+\])?")

_COMPRESSED = ("data", "indices", "indptr")
_OTHER_PARTS = {"coo": ("data", "row", "col"), "dia": ("data", "offsets")}
_SPARSE_CLASSES = {
    f"{layout}_{style}": getattr(sparse, f"{layout}_{style}")
    for layout in ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    for style in ("array", "matrix")
}
_SPARSE = tuple(_SPARSE_CLASSES.values())
_MOST_EMPTY_ROWS = 2**20

_BIT_GENERATORS = {kind.__name__: kind for kind in (MT19937, PCG64, PCG64DXSM, Philox, SFC64)}
_RANDOM = (Generator, RandomState, np.random.SeedSequence, *_BIT_GENERATORS.values())
_LARGEST_POOL = 1024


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
        if kind in _SPARSE:
            return {"sparse": self._named(_take_apart_sparse(value), where)}
        if kind in _RANDOM:
            return {"random": self._named(_take_apart_random(value), where)}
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
                return _put_together_sparse(**self._named(body))
            case "random":
                return _put_together_random(**self._named(body))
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


def _take_apart_sparse(matrix: Any) -> dict[str, Any]:
    held = matrix.tocsr() if matrix.format in ("lil", "dok") else matrix
    parts = {name: getattr(held, name) for name in _OTHER_PARTS.get(held.format, _COMPRESSED)}
    return {"kind": type(matrix).__name__, "shape": [int(n) for n in matrix.shape], **parts}


def _put_together_sparse(kind: str, shape: list[int], data: Any, **parts: Any) -> Any:
    build, layout = _SPARSE_CLASSES[kind], kind[:3]
    if max(shape) > data.size + _MOST_EMPTY_ROWS:
        raise ValueError(f"a sparse matrix of {data.size:,} entries claims the shape {shape}")
    if layout == "coo":
        return build((data, (parts["row"], parts["col"])), tuple(shape))
    if layout == "dia":
        return build((data, parts["offsets"]), tuple(shape))
    compressed = sparse.csr_array if layout in ("lil", "dok") else build
    matrix = compressed((data, parts["indices"], parts["indptr"]), tuple(shape))
    matrix.check_format(full_check=True)
    return build(matrix)


def _take_apart_random(source: Any) -> dict[str, Any]:
    kind = type(source).__name__
    if isinstance(source, np.random.SeedSequence):
        return {"kind": kind, "seed": dict(source.state)}
    if isinstance(source, RandomState):
        return {"kind": kind, "state": source.get_state(legacy=False)}
    bits = source.bit_generator if isinstance(source, Generator) else source
    return {"kind": kind, "state": bits.state, "seed": getattr(bits.seed_seq, "state", None)}


def _put_together_random(kind: str, state: Any = None, seed: Any = None) -> Any:
    if seed is not None:
        if seed["pool_size"] > _LARGEST_POOL:
            raise ValueError(f"a seed's pool_size is {seed['pool_size']}")
        seed = np.random.SeedSequence(**seed)
    if kind == "SeedSequence":
        return seed
    # NumPy takes these indices into its buffers on trust.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a random generator's position is outside its buffer")
    bits = _BIT_GENERATORS[state["bit_generator"]](seed)
    if kind == "RandomState":
        source = RandomState(bits)
        source.set_state(state)
        return source
    bits.state = state
    return Generator(bits) if kind == "Generator" else bits
