"""The lecture's rates. Order p means that the error with n neurons, or an entropy number, decays as n^−p.

Numbers in parentheses refer to the lecture's equations.
"""

import math
from typing import Any

from fnm_jax.dictionaries.ridges import Fourier, ReLU
from fnm_jax.inputs import arguments

# The order of Maurey's sampling, of both relaxed greedy algorithms and of Monte Carlo sums: (21) and (23).
SAMPLING_ORDER = 0.5


def relu_order(k: int, d: int, m: int = 0) -> float:
    """Compute the approximation order on the variation space of ReLU(k): (22), (27), (28) and (41).

    Args:
        k: the power of the ReLU, at least m.
        d: the dimension.
        m: the order of the norm Hᵐ.

    Returns:
        1/2 + (2(k − m) + 1) / 2d.
    """
    m = arguments.validate_integer("m", m, minimum=0)
    k = arguments.validate_integer("k", k, minimum=m)
    return smooth_dictionary_order(relu_smoothness(k - m), d)


def relu_smoothness(k: int, p: float = 2) -> float:
    """Compute the smoothness class of a ReLU(k) neuron as a function of its parameters: (31) to (33).

    Args:
        k: the power of the ReLU.
        p: the exponent of the norm Lᵖ, from 1 to inf.

    Returns:
        k + 1/p.
    """
    return arguments.validate_integer("k", k, minimum=0) + _invert_exponent("p", p)


def smooth_dictionary_order(s: float, d: int) -> float:
    """Compute the approximation order of a smoothly parameterized dictionary: (34).

    Args:
        s: the smoothness class of the dictionary.
        d: the dimension of its parameter manifold.

    Returns:
        1/2 + s/d.
    """
    return SAMPLING_ORDER + arguments.validate_number("s", s, minimum=0) / arguments.validate_integer("d", d)


def barron_order(s: float, d: int, activation: Any = "sigmoidal", m: int = 0) -> float:
    """Return the approximation order on a spectral Barron space.

    Args:
        s: the smoothness of the space.
        d: the dimension.
        activation: "sigmoidal", "decaying" (at a polynomial rate, with m bounded derivatives), "bounded",
            or ReLU(k).
        m: the order of the norm Hᵐ.

    Returns:
        The best order that (3) to (7) state. The order k + 1 of (7) holds up to a factor log n.
    """
    s = arguments.validate_number("s", s, minimum=0)
    d = arguments.validate_integer("d", d)
    m = arguments.validate_integer("m", m, minimum=0)
    if not isinstance(activation, ReLU):
        arguments.validate_choice("activation", activation, ("sigmoidal", "decaying", "bounded"))
        max_norm_order = math.inf if activation == "decaying" else 0
    elif not m and s >= (d + 1) * (activation.k + 1 / 2) + 1 / 2:
        return activation.k + 1.0
    else:
        # A finite difference of order k + 1 of ReLU^k is a B-spline, which is a decaying activation.
        max_norm_order = activation.k
    if m > max_norm_order:
        raise ValueError(f"The lecture gives no order in Hᵐ with `m` = {m} for `activation` = {activation}.")
    arguments.validate_number("s", s, minimum=1 / 2 if isinstance(activation, ReLU) and not m else m + 1)
    return 1 / 4 if activation == "bounded" else SAMPLING_ORDER


def sobolev_order(s: float, d: int, m: int = 0) -> float:
    """Compute the approximation order on Hˢ of n polynomials (47), or n Gaussian kernels if s > d/2 (48).

    Args:
        s: the smoothness, at least m.
        d: the dimension.
        m: the order of the norm Hᵐ.

    Returns:
        (s − m) / d. See also (49).
    """
    m = arguments.validate_integer("m", m, minimum=0)
    return (arguments.validate_number("s", s, minimum=m) - m) / arguments.validate_integer("d", d)


def entropy_order(dictionary: ReLU | Fourier, d: int) -> float:
    """Compute the order of the entropy numbers in L² of the unit ball of 𝒦₁(𝔻): (52).

    Args:
        dictionary: ReLU(k) or Fourier(smoothness=s).
        d: the dimension.

    Returns:
        1/2 + (2k + 1) / 2d for ReLU(k), and 1/2 + s/d for Fourier(smoothness=s).
    """
    arguments.validate_instance("dictionary", dictionary, ReLU | Fourier, "ReLU(k) or Fourier(smoothness=s)")
    if not dictionary.complete:
        raise ValueError(f"`dictionary` must not restrict its directions or frequencies; got {dictionary}.")
    if isinstance(dictionary, ReLU):
        return relu_order(dictionary.k, d)
    return smooth_dictionary_order(dictionary.decay, d)


def sobolev_entropy_order(s: float, d: int, p: float = 2, q: float = 2) -> float:
    """Compute the order of the entropy numbers in Lᵖ of the unit ball of Wˢ(L_q): (50).

    Args:
        s: the smoothness, greater than d (1/q − 1/p).
        d: the dimension.
        p, q: the Lebesgue exponents, from 1 to inf.

    Returns:
        s/d.
    """
    order = sobolev_order(arguments.validate_positive("s", s), d)
    critical_order = _invert_exponent("q", q) - _invert_exponent("p", p)
    if order <= critical_order:
        raise ValueError(
            f"`s` must exceed d (1/q − 1/p) = {d * critical_order:g} for compactness in Lᵖ; got {s}."
        )
    return order


def analytic_entropy_exponent(d: int) -> float:
    """Compute the power of n at which log(1/εₙ) grows for bounded analytic functions: (51).

    Args:
        d: the dimension.

    Returns:
        1 / (d + 1).
    """
    return 1 / (arguments.validate_integer("d", d) + 1)


def cube_entropy(n: int, d: int = 1) -> float:
    """Compute the entropy number εₙ of the unit cube in the maximum norm: (46).

    Args:
        n: the number of bits, at most 1000.
        d: the dimension.

    Returns:
        The smallest radius for which 2ⁿ balls cover the cube.
    """
    n = arguments.validate_integer("n", n, minimum=0, maximum=1000)
    d = arguments.validate_integer("d", d)
    return 1 / (2 * math.floor(2 ** (n / d)))


def _invert_exponent(name: str, exponent: float) -> float:
    """Return 1/`exponent` for a Lebesgue exponent from 1 to inf."""
    if isinstance(exponent, float) and exponent == math.inf:
        return 0.0
    return 1 / arguments.validate_number(name, exponent, 1)
