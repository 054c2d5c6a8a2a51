"""Conversion between function trains and networks of `ProductElements`."""

import numpy as np

from fnm_jax.dictionaries.manifolds import build_fixed_manifold
from fnm_jax.dictionaries.products import ProductElements
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain
from fnm_jax.networks.network import Network

# Sizes are padded to multiples of these numbers, so that few shapes compile.
RANK_MULTIPLE = 4
MODE_MULTIPLE = 16


def build_network(function: FunctionTrain) -> Network:
    """Return `function` with one neuron for each term of its sum at the largest rank."""
    if function.is_balanced:
        cores, split_axis = function.cores, int(np.argmax([len(core) for core in function.cores]))
        coefficients = np.ones(len(cores[split_axis]))
    else:
        cores, split_axis, coefficients = _decompose_at_largest_rank(function.cores)
    meshes = function.meshes
    rank = _round_up(algebra.get_max_rank(cores), RANK_MULTIPLE)
    mode_count = _round_up(max(core.shape[1] for core in cores), MODE_MULTIPLE)
    breakpoint_count = _round_up(max(len(mesh.breakpoints) for mesh in meshes), MODE_MULTIPLE)
    padded_cores = np.zeros((len(cores), mode_count, rank, rank))
    breakpoints = np.array([[mesh.breakpoints[-1]] * breakpoint_count for mesh in meshes])
    mode_cells = np.full((len(cores), mode_count), -1)
    for axis, (mesh, core) in enumerate(zip(meshes, cores, strict=True)):
        left_rank, size, right_rank = core.shape
        padded_cores[axis, :size, :left_rank, :right_rank] = (
            core.swapaxes(0, 1) * mesh.mode_scales[:, None, None]
        )
        breakpoints[axis, : len(mesh.breakpoints)] = mesh.breakpoints
        mode_cells[axis, :size] = mesh.mode_cells
    elements = build_elements(padded_cores, breakpoints, mode_cells, split_axis)
    return Network(elements, np.eye(len(coefficients), rank), coefficients)


def _decompose_at_largest_rank(train: algebra.Train) -> tuple[algebra.Train, int, np.ndarray]:
    """Return orthonormal cores, and the axis before which the returned singular values multiply them."""
    cores = algebra.orthogonalize(train)
    split_axis = int(np.argmax([len(core) for core in cores]))
    for axis in range(split_axis):
        basis, triangle = np.linalg.qr(cores[axis].reshape(-1, cores[axis].shape[2]))
        cores[axis] = basis.reshape(*cores[axis].shape[:2], -1)
        cores[axis + 1] = algebra.multiply_left(triangle, cores[axis + 1])
    center = cores[split_axis]
    left, singular_values, right = np.linalg.svd(center.reshape(len(center), -1), full_matrices=False)
    cores[split_axis] = right.reshape(-1, *center.shape[1:])
    if split_axis:
        cores[split_axis - 1] = algebra.multiply_right(cores[split_axis - 1], left)
    else:
        cores[0] = left.item() * cores[0]
    return cores, split_axis, singular_values


def build_elements(
    cores: np.ndarray,
    breakpoints: np.ndarray,
    mode_cells: np.ndarray,
    weighted_axis: int,
) -> ProductElements:
    """Return the elements with these padded arrays, which `ProductElements` documents."""
    is_earlier = np.tri(mode_cells.shape[1], k=-1, dtype=bool)
    mode_degrees = np.array([(is_earlier & (row[:, None] == row)).sum(axis=1) for row in mode_cells])
    mode_degrees *= mode_cells >= 0
    return ProductElements(
        build_fixed_manifold(cores.shape[-1]),
        cores,
        breakpoints,
        mode_cells,
        mode_degrees,
        np.arange(len(cores)) == weighted_axis,
        _round_up(int(mode_degrees.max()) + 1, MODE_MULTIPLE) - 1,
    )


def extract_function(network: Network) -> FunctionTrain | None:
    """Return the train of a network of `ProductElements`, or None for any other network."""
    elements = network.elements
    if not isinstance(elements, ProductElements):
        return None
    theta = np.asarray(network.coefficients, float) @ np.asarray(network.parameters, float)
    arrays = elements.cores, elements.breakpoints, elements.mode_cells, elements.is_weighted
    meshes, cores = [], []
    for core, breakpoints, mode_cells, is_weighted in zip(*map(np.asarray, arrays), strict=True):
        degrees = np.bincount(mode_cells[mode_cells >= 0]) - 1
        meshes.append(AxisMesh(breakpoints[: len(degrees) + 1].astype(float), degrees))
        core = (core[mode_cells >= 0] / meshes[-1].mode_scales[:, None, None]).swapaxes(0, 1)
        cores.append(theta[:, None, None] * core if is_weighted else core)
    cores[0] = cores[0][:1]
    cores[-1] = cores[-1][:, :, :1]
    for axis in range(1, len(cores)):
        # Only the padding is removed, since a truncation would lose the point values of a balanced train.
        rank = 1 + np.flatnonzero(cores[axis].any(axis=(1, 2))).max(initial=0)
        cores[axis - 1], cores[axis] = cores[axis - 1][:, :, :rank], cores[axis][:rank]
    return FunctionTrain(meshes, cores)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
