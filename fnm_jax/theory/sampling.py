"""Approximation of a network by random sampling of its neurons."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fnm_jax.dictionaries.manifolds import MAX_BIAS
from fnm_jax.inputs import arguments
from fnm_jax.networks.network import CHUNK_SIZE, Network, iterate_chunks
from fnm_jax.theory.approximation import Approximation, get_approximation_order
from fnm_jax.theory.networks import get_network, get_relu_power, is_axis_aligned, resolve_domain
from fnm_jax.theory.rates import SAMPLING_ORDER
from fnm_jax.theory.study import Study, parse_sizes
from fnm_jax.theory.target import Target, evaluate_elements

MAX_NEURONS = 2**16
MAX_REPEATS = 2**12
MAX_CELLS = 2**12
MAX_INTERPOLATION_WEIGHTS = 2**23
# With more cells, the results would have about as many neurons as the networks of `peano` and `radon`.
DEFAULT_CELLS_BY_DIMENSION = {1: 32, 2: 16, 3: 4}


def maurey(f: Any, neurons: Any = 256, *, repeats: int = 128, key: Any = 0) -> Approximation:
    """Approximate a network by the mean of n neurons, each drawn with probability |aᵢ| / M, where M = Σ|aᵢ|.

    Args:
        f: a network.
        neurons: the values of n, or one integer that expands to itself and four halvings.
        repeats: the number of independent samples for each n.
        key: the random seed, as in `solve`.

    Returns:
        The first sampled network for each n, the root mean square L² errors over all samples, and Maurey's
        bound (23), M |𝔻| / √n, where 𝔻 consists of the neurons of f.
    """
    network = _get_nonzero_neurons(f)
    sizes = parse_sizes("neurons", neurons, MAX_NEURONS)
    repeats = arguments.validate_integer("repeats", repeats, maximum=MAX_REPEATS)
    rng = arguments.build_generator("key", key)
    target = Target(f, resolve_domain(f))
    l1_norm = np.abs(network.coefficients).sum()

    def sample_network(neuron_count: int) -> Network:
        indices, coefficients = _sample_neurons(network, neuron_count, rng)
        return Network(network.elements, network.parameters[indices], coefficients)

    max_element_norm = max(
        target.compute_l2_norm(evaluate_elements(network.elements, chunk, target.points)).max()
        for (chunk,) in iterate_chunks(CHUNK_SIZE, network.parameters)
    )
    bounds = {"bound (23)": l1_norm * max_element_norm / np.sqrt(sizes)}
    samples_by_size = [[sample_network(n) for _ in range(repeats)] for n in sizes]
    return _build_approximation(target, samples_by_size, SAMPLING_ORDER, bounds)


def interpolated_sampling(f: Any, cells: Any = None, *, repeats: int = 4, key: Any = 0) -> Approximation:
    """Approximate a ReLU(k) network by the lecture's construction (35) to (39).

    The parameter space is partitioned into cubic cells. In each cell, the neuron is interpolated by
    polynomials of degree k in its parameters. The remainder is sampled, with one sample per node.

    Args:
        f: a ReLU(k) network with many more neurons than the results.
        cells: the numbers of cells along each axis of each face of the cube that circumscribes the sphere of
            directions, or one integer that expands to itself and four halvings. The bias has twice as many.
        repeats: the number of independent samples for each number of cells.
        key: the random seed, as in `solve`.

    Returns:
        The first sampled network for each number of cells, and the root mean square L² errors.
    """
    network = _get_nonzero_neurons(f)
    domain = resolve_domain(f)
    k = get_relu_power(network.elements)
    if k is None or is_axis_aligned(network.elements):
        raise ValueError("`f` must be a network of the dictionary ReLU(k), with unrestricted directions.")
    weight_count = len(network.coefficients) * (k + 1) ** domain.dimension
    if weight_count > MAX_INTERPOLATION_WEIGHTS:
        raise ValueError(
            f"`f` requires {weight_count:,} interpolation weights; "
            f"the limit is {MAX_INTERPOLATION_WEIGHTS:,}."
        )
    default_cells = DEFAULT_CELLS_BY_DIMENSION.get(domain.dimension, 2)
    if k > 1 and domain.dimension > 1:
        default_cells //= 2
    sizes = parse_sizes("cells", default_cells if cells is None else cells, MAX_CELLS)
    repeats = arguments.validate_integer("repeats", repeats, maximum=MAX_REPEATS)
    rng = arguments.build_generator("key", key)

    def sample_networks(cell_count: int) -> list[Network]:
        nodes, node_indices, weights = _build_stencils(np.asarray(network.parameters), k, cell_count)

        def interpolate_neurons(indices: np.ndarray | slice, coefficients: Any) -> np.ndarray:
            contributions = coefficients[:, None] * weights[indices]
            return np.bincount(node_indices[indices].ravel(), contributions.ravel(), len(nodes))

        interpolant = interpolate_neurons(slice(None), network.coefficients)
        samples = (_sample_neurons(network, len(nodes), rng) for _ in range(repeats))
        return [
            Network(
                network.elements,
                np.vstack([nodes, network.parameters[indices]]),
                np.append(interpolant - interpolate_neurons(indices, coefficients), coefficients),
            )
            for indices, coefficients in samples
        ]

    target = Target(f, domain)
    samples_by_size = [sample_networks(size) for size in sizes]
    predicted_order = get_approximation_order(network.elements, domain.dimension)
    return _build_approximation(target, samples_by_size, predicted_order)


def sharp_example(neurons: Any = 256) -> Study:
    """Compute the best n-term errors of (e₁ + … + e₂ₙ) / 2n in ℓ².

    Args:
        neurons: the values of n, or one integer that expands to itself and four halvings.

    Returns:
        A study whose errors are half of the bound (23), which shows that its order is sharp.
    """
    sizes = parse_sizes("neurons", neurons, MAX_NEURONS)
    # For orthonormal elements, the best n-term approximation keeps the n largest coefficients.
    errors = [np.linalg.norm(np.full(2 * n, 1 / (2 * n))[n:]) for n in sizes]
    return Study("neurons", sizes, "ℓ² error", errors, SAMPLING_ORDER, {"bound (23)": 1 / np.sqrt(sizes)})


def _get_nonzero_neurons(f: Any) -> Network:
    """Return the network of `f` without its zero coefficients, after checking that it can be sampled."""
    network = get_network(f)
    if network.subdomains is not None:
        raise ValueError("`f` has neurons that are restricted to subdomains. Pass a `dictionary` to `solve`.")
    if not network.coefficients.any():
        raise ValueError("`f` is zero, so there is no neuron to sample.")
    is_nonzero = network.coefficients != 0
    return Network(network.elements, network.parameters[is_nonzero], network.coefficients[is_nonzero])


def _sample_neurons(network: Network, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the neuron indices and coefficients of an unbiased estimator of `network`, of shape (count,)."""
    magnitudes = np.abs(network.coefficients)
    indices = rng.choice(len(magnitudes), count, p=magnitudes / magnitudes.sum())
    return indices, np.sign(network.coefficients[indices]) * magnitudes.sum() / count


def _build_approximation(
    target: Target,
    samples_by_size: Sequence[Sequence[Network]],
    predicted_order: float | None,
    bounds: dict[str, np.ndarray] | None = None,
) -> Approximation:
    """Combine the first network of each size with the root mean square error of all of that size."""
    errors = [
        np.sqrt(np.mean([target.compute_l2_error(network) ** 2 for network in networks]))
        for networks in samples_by_size
    ]
    history = target.build_history([networks[0] for networks in samples_by_size])
    return Approximation(history, predicted_order, bounds, errors)


def _build_stencils(
    parameters: np.ndarray, k: int, cell_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the Lagrange interpolation stencil of each neuron in parameter space.

    Args:
        parameters: unit directions and biases, of shape (neurons, d + 1).
        k: the polynomial degree.
        cell_count: the number of cells along each axis of a face.

    Returns:
        The nodes of the nonempty cells, of shape (nodes, d + 1); and each neuron's node indices and Lagrange
        weights, both of shape (neurons, (k + 1)^d).
    """
    neuron_count = len(parameters)
    d = parameters.shape[1] - 1
    face_axes = np.abs(parameters[:, :-1]).argmax(axis=1)
    normal_components = parameters[np.arange(neuron_count), face_axes]
    is_tangential = np.arange(d + 1) != face_axes[:, None]
    cube_parameters = np.column_stack(
        [parameters[:, :-1] / np.abs(normal_components[:, None]), parameters[:, -1]]
    )
    # In cell coordinates, each cell has side 1 and integer corners.
    half_widths = np.append(np.ones(d - 1), MAX_BIAS)
    cell_coordinates = (
        (cube_parameters[is_tangential].reshape(neuron_count, d) + half_widths) * cell_count / 2
    )
    corners = np.clip(np.floor(cell_coordinates), 0, half_widths * cell_count - 1)

    reference_nodes = np.linspace(0, 1, k + 1) if k else np.array([0.5])
    powers = (cell_coordinates - corners)[..., None] ** np.arange(k + 1)
    lagrange_values = powers @ np.linalg.inv(np.vander(reference_nodes, increasing=True))
    stencil = np.array(list(itertools.product(range(k + 1), repeat=d)))
    weights = lagrange_values[:, np.arange(d), stencil].prod(axis=2)

    cell_keys = np.column_stack([face_axes, np.sign(normal_components), corners])
    cells, cell_indices = np.unique(cell_keys, axis=0, return_inverse=True)
    face_coordinates = (cells[:, None, 2:] + reference_nodes[stencil]) * 2 / cell_count - half_widths
    nodes = np.empty((*face_coordinates.shape[:2], d + 1))
    for axis in range(d):
        on_face = cells[:, 0] == axis
        nodes[on_face] = np.insert(face_coordinates[on_face], [axis], cells[on_face, 1, None, None], axis=2)
    # Adjacent cells and faces have nodes in common.
    nodes, node_indices = np.unique(nodes.reshape(-1, d + 1).round(14), axis=0, return_inverse=True)
    nodes[:, :-1] /= np.linalg.norm(nodes[:, :-1], axis=1, keepdims=True)
    return nodes, node_indices.reshape(len(cells), -1)[cell_indices.ravel()], weights
