"""Named parameters, which let fitting, counting and saving treat every part of a model alike."""

import copy
import inspect
from collections.abc import Callable, Mapping, Set
from functools import cache, wraps
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from fasthmm._data import checks
from fasthmm._typing import Array

Result = TypeVar("Result")

# "simplex" sums to one along the last axis; "covariance" is symmetric and positive definite.
Domain = Literal[
    "real", "angle", "positive", "non-negative", "probability", "simplex", "covariance"
]

CLOSED_DOMAINS = ("simplex", "probability", "non-negative")  # Those that include their bounds.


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
    """Let a `lasting` part keep the result of a method, which callers must not change."""

    @wraps(method)
    def recall(self: "Part") -> Result:
        if (known := self._derived) is None:
            return method(self)
        if method not in known:
            known[method] = method(self)
        return known[method]

    return recall


class Part:
    """A model's start, its transition model or its emission family.

    It holds settings and parameters as attributes, with None for a parameter that a fit is to
    initialise. A fit never changes it: `checked`, `prepare` and `m_step` return new parts.
    """

    closed_form = True  # Whether one M-step on known states reaches the maximum.
    # Whether its E-step and M-step obey the rules of `_simd.recording`. It is not inherited.
    is_recordable = False
    _derived: _Derived | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.is_recordable = vars(cls).get("is_recordable", False)

    def parameters(self) -> tuple[Parameter, ...]:
        """The declaration, from which checking, counting and relabelling follow."""
        raise NotImplementedError

    def values(self) -> dict[str, Any]:
        """Its parameters by name.

        Returns
        -------
        dict
            The values themselves, with None for those that are unset.

        Examples
        --------
        >>> fasthmm.emissions.Weibull(shapes=[1, 2]).values()
        {'shapes': [1, 2], 'scales': None}
        """
        values = {}
        for parameter in self.parameters():  # Quicker than a comprehension, and called often.
            values[parameter[0]] = getattr(self, parameter[0])
        return values

    def covariate_keys(self) -> tuple[str | int, ...]:
        """The columns of the user's covariates that it names, by name or position."""
        return ()

    def replace(self, **changes: Any) -> Self:
        new = object.__new__(type(self))
        new.__dict__ = self.__dict__ | changes
        if self._derived is not None:
            del new._derived
        return new

    def lasting(self) -> Self:
        """A copy that will serve many calls, and so keeps what is `derived` from it."""
        new = self.replace()
        new._derived = _Derived()
        return new

    def contents(self) -> list[Any]:
        """Everything that decides what it does."""
        return [type(self), *self.__dict__.values()]

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with those of `values` that are its own parameters.

        Parameters
        ----------
        values : dict
            New values by name. Other names are ignored.

        Returns
        -------
        Self
            The copy, which is not yet checked.

        Examples
        --------
        >>> fasthmm.emissions.Poisson([1, 5]).with_values({"lambdas": [2, 6]}).lambdas
        [2, 6]
        """
        return self.replace(**{name: values[name] for name in self.values() if name in values})

    def checked(self, n_states: int) -> Self:
        """A copy whose parameters, where set, are valid float64 arrays.

        Parameters
        ----------
        n_states : int
            The number of states, K.

        Returns
        -------
        Self
            The copy. An invalid parameter raises a ValueError that names it.

        Examples
        --------
        >>> fasthmm.emissions.Poisson([1, 5]).checked(2).lambdas.T
        array([[1., 5.]])
        """
        new = self.replace()
        for parameter in self.parameters():
            if (value := getattr(self, parameter.name)) is not None:
                setattr(new, parameter.name, parameter.checked(value, n_states))
        return new

    def structured(self, n_states: int) -> Self:
        """A copy in which a structure, such as left-to-right, fills in what is unset."""
        return self

    def prepare(self, n_states: int, data: Any) -> Self:
        """A copy that is ready to be fitted, with its priors checked.

        `data` is what the part reads: observations for a family, and `Covariates` for the others.
        """
        return self

    def m_step(self, statistics: Any, free: Set[str]) -> Self:
        """The M-step for the parameters named in `free`, from the E-step's `statistics`."""
        raise NotImplementedError

    def m_step_by(
        self, step: Callable[..., Any], statistics: Any, free: Set[str], prefix: str = ""
    ) -> Self:
        """`m_step`, done by `step(part, statistics, free, prefix)` for each part that owns
        parameters. `prefix` is what their names begin with in the whole model.
        """
        return step(self, statistics, free, prefix)

    def q_function(self, statistics: Any) -> tuple[float, dict[str, Array]]:
        """What `m_step` maximises, up to a constant, and its gradient at this part's parameters.

        That is the expected complete log-likelihood, plus the log of any prior. `statistics` may
        come from an E-step at other parameters. If they come from these, the gradient is that of
        the log-likelihood itself, by Fisher's identity.

        The gradient has an array for each parameter, with the shape of its stored entries. Entries
        of a distribution count as independent. For a covariance it is the symmetric G for which
        the change is tr(G dΣ). Where an entry is on the boundary of its domain, any finite number.
        """
        raise NotImplementedError

    def attributes(self) -> dict[str, Any]:
        """What an estimator keeps of a fit, by name without the trailing underscore."""
        return self.values()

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

    def held_entries(self) -> dict[str, Array]:
        """Masks of the stored entries that no fit estimates, such as a reference's log-odds."""
        return {}

    def unbounded_entries(self) -> dict[str, Array]:
        """Masks of the entries whose estimates, in the last fit, ran off towards infinity."""
        return {}

    def states_are_alike(self) -> bool:
        """Whether the settings, such as priors, treat all states the same."""
        return True

    def penalty(self) -> float | None:
        """What a variational bound takes off the log-likelihood that the E-step finds."""
        return None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments, as scikit-learn asks for them.

        Parameters
        ----------
        deep : bool, default True
            Also give the families within this one, and their arguments as "key__argument".

        Returns
        -------
        dict
            The arguments by name.

        Examples
        --------
        >>> from fasthmm.emissions import Gamma, Independent
        >>> Independent({"step": Gamma()}).get_params()["step__zero_mass"]
        False
        """
        kind: type = type(self)
        params = {name: getattr(self, name) for name in _arguments(kind)}
        for prefix, (name, key) in _inner_parts(params).items() if deep else ():
            part = params[name] if key is None else params[name][key]
            params.setdefault(prefix, part)
            params |= {f"{prefix}__{own}": value for own, value in part.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change arguments in place. A family within this one is replaced by a changed copy.

        Parameters
        ----------
        **params : dict
            New values, under the names that `get_params` gives.

        Returns
        -------
        self
            The family.

        Examples
        --------
        >>> from fasthmm.emissions import Gaussian
        >>> Gaussian().set_params(covariance_type="full").covariance_type
        'full'
        """
        new = self.get_params(deep=False)
        new |= {name: params.pop(name) for name in new.keys() & params.keys()}
        # A column's name may hold "__" itself, so the longest prefix has the first claim.
        for prefix, (name, key) in sorted(_inner_parts(new).items(), reverse=True):
            old = new[name] if key is None else new[name][key]
            part = params.pop(prefix, old)
            own = [each for each in params if each.startswith(prefix + "__")]
            if changes := {each[len(prefix) + 2 :]: params.pop(each) for each in own}:
                part = part.replace().set_params(**changes)
            if part is not old:
                new[name] = part if key is None else {**new[name], key: part}
        if params:
            raise ValueError(
                f"{type(self).__name__} has no parameter {min(params)!r}. "
                f"It has {', '.join(self.get_params())}"
            )
        vars(self).update(new)
        return self

    def __sklearn_clone__(self) -> Self:
        return copy.deepcopy(self)  # Parameters that are set are starting values, so they stay.


@cache
def _arguments(kind: type) -> tuple[str, ...]:
    arguments = inspect.signature(kind).parameters.values()
    return tuple(a.name for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD))


def _inner_parts(arguments: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """For each part among `arguments` or in a dict there, its name in `get_params` and place."""
    return {name: (name, None) for name, part in arguments.items() if isinstance(part, Part)} | {
        ",".join(map(str, key)) if isinstance(key, tuple) else str(key): (name, key)
        for name, value in arguments.items()
        if isinstance(value, Mapping)
        for key, part in value.items()
        if isinstance(part, Part)
    }


def _in_c_order(value: Any) -> Any:
    return value if checks.is_sparse(value) else np.asarray(value, order="C")
