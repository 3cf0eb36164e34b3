"""SciPy's sparse matrices, as plain values and back."""

from typing import Any

from scipy import sparse

_COMPRESSED = ("data", "indices", "indptr")
_OTHER_PARTS = {"coo": ("data", "row", "col"), "dia": ("data", "offsets")}
_CLASSES = {
    f"{layout}_{style}": getattr(sparse, f"{layout}_{style}")
    for layout in ("csr", "csc", "bsr", "coo", "dia", "lil", "dok")
    for style in ("array", "matrix")
}
KINDS = tuple(_CLASSES.values())
_MOST_EMPTY_ROWS = 2**20


def take_apart(matrix: Any) -> dict[str, Any]:
    held = matrix.tocsr() if matrix.format in ("lil", "dok") else matrix
    parts = {name: getattr(held, name) for name in _OTHER_PARTS.get(held.format, _COMPRESSED)}
    return {"kind": type(matrix).__name__, "shape": [int(n) for n in matrix.shape], **parts}


def put_together(kind: str, shape: list[int], data: Any, **parts: Any) -> Any:
    build, layout = _CLASSES[kind], kind[:3]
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
