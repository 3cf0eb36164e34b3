"""SciPy's optimiser, for the M-steps that have no closed form."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from fasthmm.kernels.jit import Array

Loss = Callable[[Array], tuple[float, Array]]


def descend(loss: Loss, size: int, flat: float) -> Array | None:
    """Minimise from the origin until the slope is below `flat`; None if it stays at 0 or more."""
    minimize, pools = _libraries()
    options = {"ftol": 1e-15, "gtol": flat, "maxiter": 500, "maxcor": 20}
    # BLAS would wake its threads for tiny systems, and on a busy machine wait long for them.
    with pools.limit(limits=1):
        point = minimize(loss, np.zeros(size), jac=True, method="L-BFGS-B", options=options)
    # After a failed line search, the value that is reported belongs to another point.
    value = point.fun if point.success else loss(point.x)[0]
    return point.x if value < 0 else None


@cache
def _libraries() -> tuple[Any, Any]:
    from scipy.optimize import minimize
    from threadpoolctl import ThreadpoolController

    return minimize, ThreadpoolController().select(user_api="blas")
