"""The Galerkin equations on a tensor-product space, applied one axis at a time.

A trace names one field of `Tables` for each axis. So ("slopes", "values") is ∂₀u at the interior nodes, and
("values", "upper") is u on the face x₁+. Everything refers to the unit cube.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnm_jax.dictionaries.splines import contract_axes
from fnm_jax.discretization.grid.spaces import AxisSpace, Tables
from fnm_jax.runtime.arrays import Array

type Trace = tuple[str, ...]
type Space = tuple[AxisSpace, ...]

END_NAMES = "lower", "upper"


def build_trace(dimension: int, axis: int | None = None, name: str = "values") -> Trace:
    """Return the trace that takes the table `name` along `axis`, and values along the other axes."""
    return tuple(name if index == axis else "values" for index in range(dimension))


class GridSystem(NamedTuple):
    """The sampled data. Each array has d axes, and broadcasts to the nodes of its trace T.

    Attributes:
        coefficients: those of ∫ Tu · Tv.
        velocities: those of ∫ Tu · v.
        loads: those of ∫ Tv.
        boundary_values: the values of Tu that Dirichlet conditions prescribe.
    """

    coefficients: dict[Trace, Array]
    velocities: dict[Trace, Array]
    loads: dict[Trace, Array]
    boundary_values: dict[Trace, Array]

    @property
    def is_floating(self) -> bool:
        """Whether a differential operator has no Dirichlet condition, so that its first mode is constant."""
        return not self.boundary_values and any("slopes" in trace for trace in self.coefficients)

    @property
    def is_singular(self) -> Array:
        """Whether constants are in the null space."""
        if not self.is_floating:
            return jnp.asarray(False)
        are_zero = [
            (values == 0).all() for trace, values in self.coefficients.items() if "slopes" not in trace
        ]
        return jnp.asarray(are_zero, bool).all()


def _get_matrices(tables: Sequence[Tables], trace: Trace) -> list[Array]:
    return [getattr(axis_tables, name) for axis_tables, name in zip(tables, trace, strict=True)]


def _apply_weights(space: Space, trace: Trace, values: Array) -> Array:
    """Multiply `values` by the quadrature weights of `trace`."""
    for index, (axis, name) in enumerate(zip(space, trace, strict=True)):
        if name not in END_NAMES:
            values = values * axis.weights.reshape(
                [-1 if other == index else 1 for other in range(len(space))]
            )
    return values


def integrate_trace(space: Space, trace: Trace, values: Array) -> Array:
    """Integrate `values` over the unit cube or the face that `trace` refers to."""
    return _apply_weights(space, trace, values).sum()


def _compute_fluxes(system: GridSystem, tables: Sequence[Tables], coefficients: Array) -> dict[Trace, Array]:
    """Return what multiplies each trace of the test function, for u with `coefficients` in `tables`."""
    traces = {
        trace: contract_axes(_get_matrices(tables, trace), coefficients) for trace in system.coefficients
    }
    fluxes = {trace: values * traces[trace] for trace, values in system.coefficients.items()}
    interior = build_trace(len(tables))
    for trace, velocity in system.velocities.items():
        fluxes[interior] = fluxes.get(interior, 0) + velocity * traces[trace]
    return fluxes


def _test_with_modes(space: Space, fluxes: dict[Trace, Array]) -> jax.Array:
    """Return Σ ∫ flux · Tv for every mode v."""
    modes = [axis.modes for axis in space]
    terms = (
        contract_axes(
            [matrix.T for matrix in _get_matrices(modes, trace)], _apply_weights(space, trace, flux)
        )
        for trace, flux in fluxes.items()
    )
    return functools.reduce(jnp.add, terms)


def apply_operator(space: Space, system: GridSystem, amplitudes: Array) -> Array:
    """Apply the operator to the `amplitudes` of the modes. A singular one maps the constant to itself."""
    image = _test_with_modes(space, _compute_fluxes(system, [axis.modes for axis in space], amplitudes))
    first = (0,) * len(space)
    return image.at[first].add(system.is_singular * amplitudes[first]) if system.is_floating else image


def compute_residual(space: Space, system: GridSystem, coefficients: Array) -> Array:
    """Test the residual of the spline with B-spline `coefficients` against the modes.

    In a singular system the equation of the constant mode is replaced by mean u = 0.
    """
    splines = [axis.splines for axis in space]
    # The mean bypasses the slopes, where it would only cause rounding error.
    mean = compute_mean(space, coefficients)
    fluxes = _compute_fluxes(system, splines, coefficients - mean)
    for trace, values in system.coefficients.items():
        if "slopes" not in trace:
            fluxes[trace] += mean * values
    for trace, load in system.loads.items():
        fluxes[trace] = fluxes.get(trace, 0) - load
    residual = -_test_with_modes(space, fluxes)
    first = (0,) * len(space)
    if not system.is_floating:
        return residual
    return residual.at[first].set(jnp.where(system.is_singular, -mean, residual[first]))


def compute_mean(space: Space, coefficients: Array) -> Array:
    """Return the mean of the spline with B-spline `coefficients`."""
    return contract_axes([axis.integrals for axis in space], coefficients).reshape(())


def compute_energy_norm(space: Space, system: GridSystem, coefficients: Array) -> Array:
    """Return the norm of a spline in the symmetric terms, with the magnitudes of their coefficients."""
    splines = [axis.splines for axis in space]
    squares = (
        integrate_trace(
            space, trace, abs(values) * contract_axes(_get_matrices(splines, trace), coefficients) ** 2
        )
        for trace, values in system.coefficients.items()
    )
    return jnp.sqrt(sum(squares))


def impose_boundary_values(space: Space, system: GridSystem, coefficients: Array) -> Array:
    """Replace the B-spline `coefficients` on each Dirichlet face by the L² projection of its data."""
    for trace, values in system.boundary_values.items():
        matrices = [
            axis.projection if name == "values" else jnp.ones((1, 1))
            for axis, name in zip(space, trace, strict=True)
        ]
        # An offset bypasses the projection, so that a constant stays exact.
        offset = values.ravel()[0]
        variation = jnp.broadcast_to(values - offset, [matrix.shape[1] for matrix in matrices])
        slices = {"values": slice(None), "lower": slice(1), "upper": slice(-1, None)}
        face = tuple(slices[name] for name in trace)
        coefficients = jnp.asarray(coefficients).at[face].set(offset + contract_axes(matrices, variation))
    return coefficients


def build_preconditioner(space: Space, system: GridSystem) -> Callable[[Array], Array]:
    """Return P = K⁻¹ Ã K⁻¹, which approximates the inverse of the symmetric operator A from above.

    K has a constant k in place of each coefficient a, so it is diagonal in the modes, and Ã has k²/a. The
    product PA is close to the identity where a is smooth, whatever its range. Across a jump of ratio κ its
    condition number is about κ/4.
    """
    d = len(space)
    references, reciprocals = {}, {}
    for trace, values in system.coefficients.items():
        is_positive = values > 0
        inverses = jnp.where(is_positive, 1 / values, 0)
        references[trace] = jnp.where(is_positive.all(), 1 / integrate_trace(space, trace, inverses), 0)
        reciprocals[trace] = references[trace] * (references[trace] * inverses)
    rotations = list[Array | None]()
    eigenvalues = jnp.full((1,) * d, references.get(build_trace(d), 0))
    for index, axis in enumerate(space):
        get_reference = lambda name, index=index: references.get(build_trace(d, index, name))
        rotation, axis_eigenvalues = _diagonalize_axis(axis, *map(get_reference, ("slopes", *END_NAMES)))
        rotations.append(rotation)
        eigenvalues += axis_eigenvalues.reshape([-1 if other == index else 1 for other in range(d)])
    inverse_eigenvalues = jnp.where(eigenvalues > 0, 1 / eigenvalues, 0)

    def invert_reference(residual: Array) -> Any:
        rotate = lambda matrices, tensor: functools.reduce(_multiply_axis, enumerate(matrices), tensor)
        transposes = [None if rotation is None else rotation.T for rotation in rotations]
        return rotate(rotations, inverse_eigenvalues * rotate(transposes, residual))

    def precondition(residual: Array) -> Array:
        reciprocal_system = GridSystem(reciprocals, {}, {}, {})
        fluxes = _compute_fluxes(
            reciprocal_system, [axis.modes for axis in space], invert_reference(residual)
        )
        result = invert_reference(_test_with_modes(space, fluxes))
        if not system.is_floating:
            return result
        # K may be singular, so the constant mode has a term of its own.
        terms = (item for item in system.coefficients.items() if "slopes" not in item[0])
        energy = system.is_singular + sum(
            integrate_trace(space, trace, abs(values)) for trace, values in terms
        )
        return result.at[(0,) * d].add(residual[(0,) * d] / energy)

    return precondition


def _multiply_axis(tensor: Array, indexed_matrix: tuple[int, Array | None]) -> Array:
    axis, matrix = indexed_matrix
    if matrix is None:
        return tensor
    return jnp.moveaxis(jnp.tensordot(matrix, tensor, ((1,), (axis,)), precision="highest"), 0, axis)


def _diagonalize_axis(
    axis: AxisSpace, diffusion: Array | None, lower_robin: Array | None, upper_robin: Array | None
) -> tuple[Array | None, Array]:
    """Return the eigenvectors, or None for the modes themselves, and the eigenvalues of one axis of K."""
    eigenvalues = axis.eigenvalues * (0 if diffusion is None else diffusion)
    ends = (lower_robin, axis.modes.lower), (upper_robin, axis.modes.upper)
    rows = [jnp.sqrt(robin) * values for robin, values in ends if robin is not None]
    if not rows:
        return None, eigenvalues
    factor = jnp.vstack(rows)
    with jax.default_matmul_precision("highest"):
        rotation = jnp.linalg.eigh(jnp.diag(eigenvalues) + factor.T @ factor)[1]
        # Unlike the eigenvalues from `eigh`, Rayleigh quotients cannot be negative.
        return rotation, eigenvalues @ rotation**2 + ((factor @ rotation) ** 2).sum(axis=0)
