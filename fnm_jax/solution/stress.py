"""This module evaluates the stress of a displacement."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnm_jax.inputs import arguments
from fnm_jax.networks.network import Subdomains
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.systems.elasticity import Elasticity, Material
from fnm_jax.runtime.arrays import Array
from fnm_jax.runtime.jaxpr import eval_context
from fnm_jax.solution.evaluation import find_subdomain_labels


def list_materials(problem: Problem | None, partition: Subdomains | None) -> list[Material] | None:
    """Return the material of each subdomain, or None if `problem` is not an `Elasticity`."""
    if not isinstance(problem, Elasticity) or partition is None:
        return None
    with eval_context():
        return [problem.material.restrict_to(subdomain) for subdomain in partition.subdomains]


def evaluate_stress(materials: Sequence[Material], partition: Any, x: Any, gradients: Array) -> Array:
    """Return the stress at points `x` of shape (..., d), for displacement `gradients` of shape (..., d, d)."""
    dimension = gradients.shape[-1]
    lame, shear = (modulus[:, None, None] for modulus in _evaluate_moduli(materials, partition, x))
    tensors = gradients.reshape(-1, dimension, dimension)
    dilatations = jnp.trace(tensors, axis1=1, axis2=2)[:, None, None] * jnp.eye(dimension)[None]
    return (lame * dilatations + shear * (tensors + tensors.mT)).reshape(gradients.shape)


def compute_von_mises(materials: Sequence[Material], partition: Any, x: Array, stresses: Array) -> Array:
    """Return the equivalent stress for `stresses` of shape (points, d, d). Plane strain adds σ_zz."""
    trace = jnp.trace(stresses, axis1=1, axis2=2)
    squares = (stresses**2).sum(axis=(1, 2))
    if stresses.shape[-1] == 2 and not materials[0].is_plane_stress:
        lame, shear = _evaluate_moduli(materials, partition, x)
        normal_stress = trace * lame / (2 * (lame + shear))
        trace, squares = trace + normal_stress, squares + normal_stress**2
    return jnp.sqrt(jnp.maximum(0.0, (3 * squares - trace**2) / 2))


def _evaluate_moduli(materials: Sequence[Material], partition: Any, x: Any) -> tuple[Array, Array]:
    """Return λ and μ at the flattened points, from the subdomain in which the displacement is evaluated."""
    points = arguments.validate_coordinates("x", x).reshape(-1, partition.domain.dimension)
    labels = find_subdomain_labels(partition, points)

    def evaluate_field(name: str) -> Array:
        values = jnp.zeros(len(points))
        for label, material in enumerate(materials):
            field = getattr(material, name)
            value = jax.vmap(field)(jnp.asarray(points, float)) if callable(field) else field
            values = jnp.where(labels == label, jnp.ravel(jnp.asarray(value)), values)
        return values

    return materials[0].convert_moduli(evaluate_field("young"), evaluate_field("poisson"))
