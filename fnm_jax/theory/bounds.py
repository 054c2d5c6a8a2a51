"""The error bounds of Hong, Siegel and Xu.

Arguments other than `d`, `degree` and `constants` may be arrays, and each result has their broadcast shape.
A constant that the paper leaves unspecified is an argument with default 1. The quadratic terms have a factor
M² where the paper prints M, because ½x² has the Lipschitz constant CM on the ball of radius M. As in the
paper, sampled energies are means: multiply by the domain's volume to obtain integrals.
"""

from typing import Any

import numpy as np

from fnm_jax.inputs import arguments


def relaxed_bound(neurons: Any, bound: Any, dictionary_norm: Any, coefficient: Any = 1) -> Any:
    """Bound the energy of the relaxed greedy algorithm above its minimum on the ball (Theorem 1).

    Args:
        neurons: n, the number of steps.
        bound: M, the bound on the variation norm.
        dictionary_norm: C, the largest norm of an element in the Hilbert space.
        coefficient: K, such that the energy is K-smooth in that norm. A penalty δ adds 1/δ to K.

    Returns:
        32 (CM)² K / n.
    """
    radius = _validate_nonnegative("dictionary_norm", dictionary_norm) * _validate_nonnegative("bound", bound)
    coefficient = _validate_nonnegative("coefficient", coefficient)
    return 32 * radius**2 * coefficient / _validate_positive("neurons", neurons)


def deviation_bound(complexity: Any) -> Any:
    """Bound E sup |sample mean − mean| over a symmetric class of functions (Theorem 2).

    Args:
        complexity: the Rademacher complexity of the class.

    Returns:
        Twice `complexity`.
    """
    return 2 * _validate_nonnegative("complexity", complexity)


def complexity_bound(
    of_values: Any,
    of_derivatives: Any,
    bound: Any,
    dictionary_norm: Any,
    coefficient: Any = 1,
    source: Any = 1,
) -> Any:
    """Bound the Rademacher complexity of the energy densities over the ball (Theorem 3).

    Args:
        of_values: R_N(𝔻).
        of_derivatives: Σ R_N(∂^α 𝔻) over |α| = m.
        bound: M, the bound on the variation norm.
        dictionary_norm: C, the largest norm of an element in W^(m,∞).
        coefficient: K, the largest coefficient of the operator.
        source: ‖f‖, the maximum of |f|.

    Returns:
        C K M² (Σ R_N(∂^α 𝔻) + R_N(𝔻)) + ‖f‖ M R_N(𝔻).
    """
    of_values = _validate_nonnegative("of_values", of_values)
    bound = _validate_nonnegative("bound", bound)
    dictionary_norm = _validate_nonnegative("dictionary_norm", dictionary_norm)
    coefficient = _validate_nonnegative("coefficient", coefficient)
    of_derivatives = _validate_nonnegative("of_derivatives", of_derivatives)
    source = _validate_nonnegative("source", source)
    lipschitz_constant = dictionary_norm * coefficient * bound
    return bound * (lipschitz_constant * (of_derivatives + of_values) + source * of_values)


def sampled_energy_bound(
    of_values: Any,
    of_derivatives: Any,
    bound: Any,
    dictionary_norm: Any,
    coefficient: Any = 1,
    source: Any = 1,
    *,
    penalty: Any = None,
    on_boundary: Any = None,
) -> Any:
    """Bound the sampling error of the energy, E sup |J_N − J| over the ball (Corollary 1).

    Args:
        of_values, of_derivatives, bound, dictionary_norm, coefficient, source: as in `complexity_bound`.
        penalty: δ, or None for natural boundary conditions.
        on_boundary: Σ R_∂,N(∂^α 𝔻) over |α| < m. It is required if and only if `penalty` is given.

    Returns:
        Twice `complexity_bound`, plus 2 C M² `on_boundary` / δ if `penalty` is given.
    """
    if (penalty is None) != (on_boundary is None):
        raise ValueError("Give both `penalty` and `on_boundary`, or neither.")
    complexity = complexity_bound(of_values, of_derivatives, bound, dictionary_norm, coefficient, source)
    if penalty is not None:
        of_traces = _validate_nonnegative("on_boundary", on_boundary)
        boundary_term = complexity_bound(0, of_traces, bound, dictionary_norm, _invert_penalty(penalty), 0)
        complexity = complexity + boundary_term
    return deviation_bound(complexity)


def rademacher_bound(points: Any, constant: Any = 1) -> Any:
    """Bound the Rademacher complexity of a ridge dictionary and its derivatives (Theorem 4).

    Args:
        points: N, the number of points in the interior or on the boundary.
        constant: the theorem's constant.

    Returns:
        constant / √N.
    """
    return _validate_nonnegative("constant", constant) / np.sqrt(_validate_positive("points", points))


def monte_carlo_bound(
    neurons: Any,
    points: Any,
    bound: Any,
    coefficient: Any = 1,
    source: Any = 1,
    *,
    penalty: Any = None,
    constants: Any = (1, 1),
) -> Any:
    """Bound the expected excess energy of the relaxed greedy algorithm (Theorems 5 and 6).

    With different `constants`, the same formula bounds the expected squared error in Hᵐ.

    Args:
        neurons: n, the number of steps.
        points: N, the number of Monte Carlo points.
        bound, coefficient, source: M, K and ‖f‖, as in `complexity_bound`.
        penalty: δ, which adds 1/δ to K (Theorem 6), or None for natural conditions (Theorem 5).
        constants: C₁ and C₂.

    Returns:
        M [C₁ (KM + ‖f‖) / √N + C₂ KM / n].
    """
    sampling_constant, greedy_constant = _validate_constants(constants, 2)
    bound = _validate_nonnegative("bound", bound)
    coefficient = _validate_nonnegative("coefficient", coefficient)
    lipschitz_constant = (coefficient + (0 if penalty is None else _invert_penalty(penalty))) * bound
    source = _validate_nonnegative("source", source)
    sampling_term = (lipschitz_constant + source) * rademacher_bound(points, sampling_constant)
    greedy_term = greedy_constant * lipschitz_constant / _validate_positive("neurons", neurons)
    return bound * (sampling_term + greedy_term)


def penalty_bound(penalty: Any, regularity: Any = 1, constant: Any = 1) -> Any:
    """Bound ‖u − u_δ‖ in Hᵐ, the error of imposing a Dirichlet condition by a penalty (Lemma 3).

    Args:
        penalty: δ.
        regularity: ‖u‖ in H²ᵐ.
        constant: the lemma's constant.

    Returns:
        constant · √δ · ‖u‖.
    """
    constant = _validate_nonnegative("constant", constant)
    regularity = _validate_nonnegative("regularity", regularity)
    return constant * regularity / np.sqrt(_invert_penalty(penalty))


def monte_carlo_dirichlet_bound(
    neurons: Any,
    points: Any,
    penalty: Any,
    bound: Any,
    coefficient: Any = 1,
    source: Any = 1,
    regularity: Any = 1,
    *,
    constants: Any = (1, 1, 1),
) -> Any:
    """Bound the mean squared error in Hᵐ against the Dirichlet solution (Theorem 7).

    Args:
        neurons, points, penalty, bound, coefficient, source: as in `monte_carlo_bound`.
        regularity: ‖u‖ in H²ᵐ.
        constants: C₁, C₂ and C₃.

    Returns:
        `monte_carlo_bound` + C₃ δ ‖u‖².
    """
    *mixed_constants, penalty_constant = _validate_constants(constants, 3)
    mixed_bound = monte_carlo_bound(
        neurons, points, bound, coefficient, source, penalty=penalty, constants=mixed_constants
    )
    return mixed_bound + penalty_constant * penalty_bound(penalty, regularity) ** 2


def quadrature_bound(neurons: Any, points: Any, d: int, degree: int, constant: Any = 1) -> Any:
    """Bound the energy-norm error with a quadrature rule and natural conditions (Theorem 8).

    The data must lie in W^(r+1,∞), and the elements in W^(m+r+1,∞).

    Args:
        neurons: n, the number of steps.
        points: N, the number of quadrature points.
        d: the dimension.
        degree: r, the polynomial degree to which the rule is exact on each cell.
        constant: the theorem's constant.

    Returns:
        constant · √(N^(−(r+1)/d) + 1/n).
    """
    interior_term = _compute_quadrature_term("points", points, arguments.validate_integer("d", d), degree)
    constant = _validate_nonnegative("constant", constant)
    return constant * np.sqrt(interior_term**2 + 1 / _validate_positive("neurons", neurons))


def quadrature_penalty_bound(
    neurons: Any, points: Any, boundary_points: Any, penalty: Any, d: int, degree: int, constant: Any = 1
) -> Any:
    """Bound the energy-norm error with a quadrature rule and mixed conditions (Theorem 9).

    Args:
        neurons, points, d, degree, constant: as in `quadrature_bound`.
        boundary_points: N₀, the number of quadrature points on the boundary.
        penalty: δ.

    Returns:
        constant · [N^(−(r+1)/2d) + (1 + 1/√δ) (N₀^(−(r+1)/(2d−2)) + 1/√n)].
    """
    interior_term = _compute_quadrature_term("points", points, arguments.validate_integer("d", d), degree)
    boundary_term = _compute_quadrature_term("boundary_points", boundary_points, d - 1, degree)
    greedy_term = _validate_positive("neurons", neurons) ** -0.5
    constant = _validate_nonnegative("constant", constant)
    penalty_factor = 1 + np.sqrt(_invert_penalty(penalty))
    return constant * (interior_term + penalty_factor * (boundary_term + greedy_term))


def quadrature_dirichlet_bound(
    neurons: Any,
    points: Any,
    boundary_points: Any,
    penalty: Any,
    d: int,
    degree: int,
    regularity: Any = 1,
    *,
    constants: Any = (1, 1),
) -> Any:
    """Bound the energy-norm error against the Dirichlet solution (Theorem 10).

    Args:
        neurons, points, boundary_points, penalty, d, degree: as in `quadrature_penalty_bound`.
        regularity: ‖u‖ in H²ᵐ.
        constants: those of Theorem 9 and of Lemma 3.

    Returns:
        `quadrature_penalty_bound` + `penalty_bound`.
    """
    mixed_constant, penalty_constant = _validate_constants(constants, 2)
    mixed_bound = quadrature_penalty_bound(
        neurons, points, boundary_points, penalty, d, degree, mixed_constant
    )
    return mixed_bound + penalty_bound(penalty, regularity, penalty_constant)


def _compute_quadrature_term(name: str, points: Any, dimension: int, degree: int) -> np.ndarray:
    """Compute N^(−(r+1)/2d), the square root of the rule's error."""
    points = _validate_positive(name, points)
    degree = arguments.validate_integer("degree", degree, minimum=0)
    # Dimension 0 is the boundary of an interval, where the sum over the endpoints is exact.
    return points ** (-(degree + 1) / (2 * dimension)) if dimension else 0 * points


def _validate_nonnegative(name: str, value: Any) -> np.ndarray:
    # The point count of a high-dimensional schedule can overflow int64.
    convertible_value = float(value) if type(value) is int else value
    array = arguments.validate_real_array(name, convertible_value, "a number or an array")
    if (array < 0).any():
        raise ValueError(f"`{name}` must be zero or positive, not {value!r}.")
    return array


def _validate_positive(name: str, value: Any) -> np.ndarray:
    array = _validate_nonnegative(name, value)
    if not array.all():
        raise ValueError(f"`{name}` must be positive, not {value!r}.")
    return array


def _invert_penalty(penalty: Any) -> np.ndarray:
    return 1 / _validate_positive("penalty", penalty)


def _validate_constants(constants: Any, count: int) -> np.ndarray:
    array = _validate_nonnegative("constants", constants)
    if array.shape != (count,):
        raise ValueError(f"`constants` must be {count} numbers, not {constants!r}.")
    return array
