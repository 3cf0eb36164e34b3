"""Named parameters, which let fitting, counting and saving treat every part of a model alike."""

from collections.abc import Callable, Mapping, Set
from functools import wraps
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from fasthmm._data import checks
from fasthmm._typing import Array

Result = TypeVar("Result")

# "simplex" sums to one along the last axis; "covariance" is symmetric and positive definite.
Domain = Literal[
    "real", "angle", "positive", "non-negative", "probability", "simplex", "covariance"
]


class Parameter(NamedTuple):
    name: str
    letter: str  # That stands for it in `params` and `init_params`.
    domain: Domain
    state_axes: tuple[int, ...] = (0,)  # Empty if all states share it.

    def checked(self, value: Any, n_states: int) -> Array:
        name, array = self.name + "_", checks.as_floats(value, self.name + "_")
        for axis in self.state_axes:
            if array.ndim <= axis or array.shape[axis] != n_states or array.size == 0:
                raise ValueError(
                    f"{name} must have n_components = {n_states} entries along axis {axis}, "
                    f"but has shape {array.shape}"
                )
        match self.domain:
            case "simplex":
                checks.require_distributions(array, name)
            case "positive":
                checks.require_between(array, name, "finite and positive", 0.0)
            case "non-negative":
                checks.require_non_negative(array, name)
            case "probability":
                checks.require_non_negative(array, name, "from 0 to 1", 1 + 2**-52)
            case _:
                checks.require_between(array, name, "finite")
        return array

    def count_free(self, value: Any) -> int:
        """How many numbers a fit could choose, if it started from `value`."""
        if checks.is_sparse(value):
            return int(value.count_nonzero()) - value.shape[0]
        match self.domain:
            case "simplex":
                return int(np.count_nonzero(value)) - value.size // value.shape[-1]
            case "covariance":
                return value.size // value.shape[-1] * (value.shape[-1] + 1) // 2
        return value.size


class _Derived(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Derived, ()  # A copy starts empty, since tables are laid out for one CPU.


def derived(method: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Let a `lasting` component keep the result of a method, which callers must not change."""

    @wraps(method)
    def recall(self: "Part") -> Result:
        if (known := self._derived) is None:
            return method(self)
        if method not in known:
            known[method] = method(self)
        return known[method]

    return recall


class Part:
    """Half of a model: its transitions or its emission family.

    It holds settings and parameters as attributes, with None for a parameter that a fit is to
    initialise. Nothing changes it: methods return new components.
    """

    _derived: _Derived | None = None

    def parameters(self) -> tuple[Parameter, ...]:
        raise NotImplementedError

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name, _, _, _ in self.parameters()}

    def replace(self, **changes: Any) -> Self:
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__ | changes
        if self._derived is not None:
            del copy._derived
        return copy

    def lasting(self) -> Self:
        """A copy that will serve many calls, and so keeps what is `derived` from it."""
        copy = self.replace()
        copy._derived = _Derived()
        return copy

    def contents(self) -> list[Any]:
        """Everything that decides what it does."""
        return [type(self), *self.__dict__.values()]

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with those of `values` that are its own parameters."""
        return self.replace(**{name: values[name] for name in self.values() if name in values})

    def checked(self, n_states: int) -> Self:
        """A copy whose parameters, where set, are valid float64 arrays."""
        copy = self.replace()
        for parameter in self.parameters():
            if (value := getattr(self, parameter.name)) is not None:
                setattr(copy, parameter.name, parameter.checked(value, n_states))
        return copy

    def take_states(self, states: Array) -> Self:
        """A copy whose state k is `states[k]`. Repeats leave the transitions to be normalised."""
        values = self.values()
        for parameter in self.parameters():
            for axis in parameter.state_axes:
                values[parameter.name] = values[parameter.name][(slice(None),) * axis + (states,)]
        return self.with_values({name: _in_c_order(value) for name, value in values.items()})

    def count_free(self, free: Set[str]) -> dict[str, int]:
        """The number of free scalars in each of the parameters named in `free`."""
        values = self.values()
        return {p.name: p.count_free(values[p.name]) for p in self.parameters() if p.name in free}

    def states_are_alike(self) -> bool:
        """Whether the settings, such as priors, treat all states the same."""
        return True

    def penalty(self) -> float:
        """What a variational bound takes off the log-likelihood that the E-step finds."""
        return 0.0


def _in_c_order(value: Any) -> Any:
    return value if checks.is_sparse(value) else np.asarray(value, order="C")
