"""Derivatives of a radial function Φ(|z|²), by the chain rule from those of the scalar Φ.

Nesting `jacfwd` in z gives the same, but at order 4 takes seconds to trace and forms whole tensors.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from fnm_jax import jets
from fnm_jax.runtime.arrays import Array

# Σ coefficient · tᵃ Φ⁽ᵇ⁾(t), keyed by (a, b).
Series = dict[tuple[int, int], float]


def compute_profile_derivatives(
    profile: Callable[[Array], Array], t: Array, dimension: int, laplacians: int, order: int
) -> list[Array]:
    """Return the derivatives in t, up to `order`, of Δ^laplacians of an elementwise `profile`."""
    series: list[Series] = [{(0, 0): 1}]
    for _ in range(laplacians):
        first = _differentiate_series(series[0])
        second = {(a + 1, b): 4 * c for (a, b), c in _differentiate_series(first).items()}
        series = [{key: second.get(key, 0) + 2 * dimension * first.get(key, 0) for key in second | first}]
    for _ in range(order):
        series.append(_differentiate_series(series[-1]))
    profile_derivatives = _compute_derivatives(profile, t, order + 2 * laplacians)
    return [
        sum((c * t**a * profile_derivatives[b] for (a, b), c in terms.items()), jnp.zeros(()))
        for terms in series
    ]


def compute_radial_partials(
    profile: Callable[[Array], Array], z: Sequence[Array], order: int, laplacians: int
) -> list[Array]:
    """Return each partial of one order of Δ^laplacians profile(|z|²). `z` has one array per axis."""
    t_derivatives = compute_profile_derivatives(
        profile, jnp.asarray(sum(component**2 for component in z)), len(z), laplacians, order
    )

    def compute_partial(counts: Counter[int]) -> Array:
        total = jnp.zeros(())
        # Faà di Bruno's formula: two derivatives along one axis may both act on the same factor z².
        for pairs in itertools.product(*(range(count // 2 + 1) for count in counts.values())):
            factors = (
                math.perm(count, 2 * pair_count)
                / math.factorial(pair_count)
                * (2 * z[axis]) ** (count - 2 * pair_count)
                for (axis, count), pair_count in zip(counts.items(), pairs, strict=True)
            )
            total += math.prod(factors, start=t_derivatives[order - sum(pairs)])
        return total

    return [compute_partial(Counter(axes)) for axes in jets.list_partials(len(z), order)]


def _differentiate_series(series: Series) -> Series:
    result = {(a, b + 1): c for (a, b), c in series.items()}
    for (a, b), c in series.items():
        if a:
            result[a - 1, b] = result.get((a - 1, b), 0) + a * c
    return result


def _compute_derivatives(profile: Callable[[Array], Array], t: Array, order: int) -> list[Array]:
    if not order:
        return [profile(t)]
    lower, higher = jax.jvp(lambda t: _compute_derivatives(profile, t, order - 1), (t,), (jnp.ones_like(t),))
    return [*lower, higher[-1]]
