"""NumPy's sources of random numbers, as plain values and back."""

from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, SFC64, Generator, Philox, RandomState

_BIT_GENERATORS = {kind.__name__: kind for kind in (MT19937, PCG64, PCG64DXSM, Philox, SFC64)}
KINDS = (Generator, RandomState, np.random.SeedSequence, *_BIT_GENERATORS.values())
_LARGEST_POOL = 1024


def take_apart(source: Any) -> dict[str, Any]:
    kind = type(source).__name__
    if isinstance(source, np.random.SeedSequence):
        return {"kind": kind, "seed": dict(source.state)}
    if isinstance(source, RandomState):
        return {"kind": kind, "state": source.get_state(legacy=False)}
    bits = source.bit_generator if isinstance(source, Generator) else source
    return {"kind": kind, "state": bits.state, "seed": getattr(bits.seed_seq, "state", None)}


def put_together(kind: str, state: Any = None, seed: Any = None) -> Any:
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
