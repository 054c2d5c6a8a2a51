"""The three-parameter network (42), which encodes any continuous function in the digits of one parameter."""

import decimal
import itertools
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from fnm_jax.display.canvas import get_or_create_axes
from fnm_jax.inputs import arguments
from fnm_jax.inputs.data import sample
from fnm_jax.runtime import threads
from fnm_jax.theory.lattice import iterate_approximations

# The largest K, the number of steps of the piecewise constant approximation.
MAX_STEP_COUNT = 48
GRID_POINT_COUNT = 2**13
# Both tolerances are relative to max|f|.
DEFAULT_RELATIVE_TOLERANCE = 0.2
MIN_RELATIVE_TOLERANCE = 1e-4
# The fraction of the tolerance allotted to the piecewise constant approximation. The rest is for encoding.
STEP_ERROR_FRACTION = 0.8
# Both precisions exceed what t needs within the limits above.
DECIMAL_DIGITS = 400
LATTICE_BITS = 1000


class ThreeParameters:
    """The function C cos(t cos⌊Kx⌋) on [0, 1].

    Attributes:
        C, t, K: the parameters. `t` is a `Decimal`.
        digits: the number of digits of `t` before the decimal point.
        error: the maximum absolute error on a uniform grid.
    """

    def __init__(self, C: float, t: Decimal, K: int, x: np.ndarray, values: np.ndarray) -> None:
        self.C = C
        self.t = t
        self.K = K
        self.digits = max(1, t.adjusted() + 1)
        with decimal.localcontext(decimal.Context(prec=DECIMAL_DIGITS)):
            self._step_values = C * _decode_step_values(t, _compute_integer_cosines(K), _compute_two_pi())
        self._grid = x
        self._target_values = values
        self.error = float(np.abs(self(x) - values).max())

    def __call__(self, x: Any) -> np.ndarray:
        x = arguments.validate_real_array("x", x, "numbers from 0 to 1")
        x = arguments.validate_points("x", x, 1)[..., 0]
        if ((x < 0) | (x > 1)).any():
            raise ValueError("`x` must lie in [0, 1].")
        return self._step_values[(self.K * x).astype(int)]

    def __repr__(self) -> str:
        return f"ThreeParameters(C {self.C:.4g}, t {self.t:.3e}, K {self.K}, error {self.error:.3g})"

    def plot(self, ax: Any = None) -> Any:
        """Plot the target function and its approximation, and return the axes."""
        ax = get_or_create_axes(ax)
        ax.plot(self._grid, self._target_values, label="f")
        ax.plot(self._grid, self(self._grid), label=f"K = {self.K}, t = {self.t:.1e}")
        ax.set(xlabel="x", ylabel="value")
        ax.legend()
        return ax


def three_parameters(f: Callable[..., Any], tolerance: float | None = None) -> ThreeParameters:
    """Find C, t and K such that C cos(t cos⌊Kx⌋) approximates f uniformly, as in (44).

    Args:
        f: a continuous function on [0, 1].
        tolerance: the maximum absolute error. The default is max|f| / 5.

    Returns:
        The approximation, with K at most 48.
    """
    x = np.linspace(0, 1, GRID_POINT_COUNT)
    values = sample("f", arguments.validate_function("f", f), x[:, None])
    C = float(np.abs(values).max()) or 1.0
    if tolerance is None:
        tolerance = DEFAULT_RELATIVE_TOLERANCE * C
    else:
        tolerance = arguments.validate_positive("tolerance", tolerance)
    arguments.validate_number("tolerance", tolerance, minimum=MIN_RELATIVE_TOLERANCE * C)
    for K in range(1, MAX_STEP_COUNT + 1):
        start_indices = np.searchsorted((K * x).astype(int), np.arange(K + 1))
        minima = np.minimum.reduceat(values, start_indices)
        maxima = np.maximum.reduceat(values, start_indices)
        # A step extends beyond its last grid point, so its range includes the next grid point.
        minima[:-1] = np.minimum(minima[:-1], values[start_indices[1:]])
        maxima[:-1] = np.maximum(maxima[:-1], values[start_indices[1:]])
        step_errors = (maxima - minima) / 2
        if step_errors.max() <= STEP_ERROR_FRACTION * tolerance:
            with decimal.localcontext(decimal.Context(prec=DECIMAL_DIGITS)), threads.limit_blas_threads():
                t = _encode_step_values((minima + maxima) / (2 * C), (tolerance - step_errors) / C)
            return ThreeParameters(C, t, K, x, values)
    raise ValueError(
        f"`tolerance` = {tolerance:g} requires K above the limit {MAX_STEP_COUNT} for this `f`. "
        "Increase `tolerance`."
    )


def _encode_step_values(step_values: np.ndarray, tolerances: np.ndarray) -> Decimal:
    """Find t such that |cos(t cos j) − step_values[j]| < tolerances[j] for every j.

    The candidates are arccos(step_values[0]) + 2πm for integers m, which are exact for j = 0.
    """
    cosines = _compute_integer_cosines(len(step_values) - 1)
    two_pi = _compute_two_pi()
    denominator = 2**LATTICE_BITS
    first_angle, *angles = map(Decimal, np.arccos(step_values))
    alphas = [int(cosine * denominator) for cosine in cosines[1:]]
    betas = [
        int((angle - first_angle * cosine) / two_pi * denominator)
        for angle, cosine in zip(angles, cosines[1:], strict=True)
    ]
    multipliers = iterate_approximations(alphas, betas, denominator)
    candidates = (round(abs(first_angle + m * two_pi), 12) for m in multipliers)
    return next(
        t
        for t in candidates
        if (np.abs(_decode_step_values(t, cosines, two_pi) - step_values) < tolerances).all()
    )


def _decode_step_values(t: Decimal, cosines: list[Decimal], two_pi: Decimal) -> np.ndarray:
    """Compute cos(t cos j) for every j, reducing the argument modulo 2π in decimal arithmetic."""
    return np.cos([float(t * cosine % two_pi) for cosine in cosines])


def _compute_integer_cosines(max_integer: int) -> list[Decimal]:
    """Compute cos 0, …, cos `max_integer` by the Chebyshev recurrence."""
    cosines = [Decimal(1), _compute_cosine(Decimal(1))]
    while len(cosines) <= max_integer:
        cosines.append(2 * cosines[1] * cosines[-1] - cosines[-2])
    return cosines


def _compute_two_pi() -> Decimal:
    """Compute 2π by the iteration x ← x + cos x, which converges cubically to π/2."""
    half_pi = Decimal(np.pi / 2)
    for _ in range(4):
        half_pi += _compute_cosine(half_pi)
    return 4 * half_pi


def _compute_cosine(x: Decimal) -> Decimal:
    """Compute cos x by its Taylor series."""
    terms = itertools.accumulate(
        range(2, DECIMAL_DIGITS, 2), lambda term, n: -term * x * x / (n * (n - 1)), initial=Decimal(1)
    )
    return sum(terms, Decimal(0))
