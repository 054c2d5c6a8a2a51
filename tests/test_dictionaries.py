import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax import jets
from fnm_jax.dictionaries.boundary_layers import BoundaryLayerElements
from fnm_jax.dictionaries.corner_powers import CornerPowers
from fnm_jax.dictionaries.elements import CustomElements
from fnm_jax.dictionaries.fundamental_solutions import FundamentalSolutions
from fnm_jax.dictionaries.line_sources import MAX_DEGREE, LineSourcePotentials
from fnm_jax.dictionaries.subdomain import SubdomainElements
from fnm_jax.networks.network import Network
from tests.helpers import (
    LINE,
    SQUARE,
    assert_solved,
    build_neumann_problem,
    compute_relative_error,
    evaluate_smooth_solution,
    sample_test_points,
)

pytestmark = pytest.mark.slow

gaussian = lambda theta, x: jnp.exp(-jnp.exp(theta[0]) * jnp.sum((x - theta[1:]) ** 2))
CUSTOM_GAUSSIANS = fnm.Dictionary(gaussian, ([-1, -0.5, -0.5], [4, 1.5, 1.5]))


@pytest.mark.parametrize(
    ("dictionary", "domain", "max_error"),
    [
        (fnm.Sigmoid(bounds=20), SQUARE, 1e-4),
        (fnm.Fourier(smoothness=2), SQUARE, 1e-4),
        (fnm.Ridge(jax.nn.softplus), SQUARE, 1e-4),
        (fnm.Dictionary(gaussian, ([-1, -0.5], [4, 1.5])), LINE, 1e-4),
        (fnm.ReLU(2) | fnm.Radial(), SQUARE, 1e-3),
    ],
    ids=repr,
)
def test_each_dictionary_solves_and_improves_with_width(dictionary, domain, max_error):
    u = fnm.solve(
        build_neumann_problem(domain),
        neurons=64,
        dictionary=dictionary,
        method=fnm.OrthogonalGreedy(form="weak"),
    )
    assert_solved(u, below=max_error)
    errors = [compute_relative_error(u.history.at(n)) for n in (16, 32, 64)]
    assert errors[1] < 1.1 * errors[0]
    assert errors[2] < 1.1 * errors[1]


def test_relu_of_minimal_power_solves_and_improves_with_width():
    """The rate varies between keys, and a low rate raises the estimate, so the median ratio is tested."""
    solutions = [
        fnm.solve(build_neumann_problem(SQUARE), neurons=64, dictionary=fnm.ReLU(1), key=key)
        for key in range(3)
    ]
    errors = np.array([[compute_relative_error(u.history.at(n)) for n in (16, 32, 64)] for u in solutions])
    ratios = [u.error_estimate for u in solutions] / errors[:, -1]
    assert errors[:, -1].max() < 2e-2
    assert (np.diff(errors) < 0).all()
    assert ratios.min() > 1 / 3
    assert np.median(ratios) < 5


def test_heaviside_fit():
    assert_solved(
        fnm.solve(fnm.Fit(LINE, evaluate_smooth_solution), neurons=64, dictionary=fnm.ReLU(0)), below=3e-2
    )


def test_error_estimate_includes_the_component_outside_the_axial_span():
    exact = lambda x: jnp.sin(3 * x[0]) + x[1] + 0.1 * (x[0] - 0.5) * (x[1] - 0.5)
    axes = fnm.ReLU(2, directions="axes")
    weak = fnm.OrthogonalGreedy(form="weak")
    u = fnm.solve(fnm.Fit(SQUARE, exact), rtol=1e-2, neurons=32, dictionary=axes, method=weak, throw=False)
    assert u.result != fnm.Result.successful
    assert (np.count_nonzero(u.parameters[:, :2], axis=1) == 1).all()
    assert u.error(exact) == pytest.approx(0.1 / 12, rel=1e-2)
    assert_solved(u, exact, below=3e-2)


@pytest.mark.parametrize(
    "dictionary",
    [
        fnm.ReLU(4),
        fnm.Tanh(),
        fnm.Fourier(smoothness=1.5),
        CUSTOM_GAUSSIANS,
        fnm.Radial(),
        fnm.Radial() | fnm.Tanh(),
    ],
    ids=repr,
)
def test_jets_agree_with_differentiating_the_element(dictionary):
    domain = fnm.Box([0, -1], [1, 2])
    elements = dictionary.build_elements(domain, 3, bounded=False)
    points = sample_test_points(domain, 5)
    parameters = elements.manifold.sample_parameters(np.random.default_rng(0), points[:3], 8)
    network = Network(elements, parameters, np.array([1.0, -2.0, 0.5]))
    value = lambda x: network.coefficients @ jax.vmap(elements.element, (0, None))(parameters, x)
    expected = jax.jit(jax.vmap(lambda x: jets.compute_jet(value, 3, x)))(points).T
    np.testing.assert_allclose(network.jets(points.T, 3), expected, rtol=1e-9, atol=1e-10)


def test_barron_weight():
    elements = fnm.Fourier(smoothness=2, bounds=10).build_elements(SQUARE, 1, bounded=True)
    value = elements.element(jnp.array([3.0, 4.0, 0.5]), jnp.array([0.1, 0.2]))
    assert value == pytest.approx(np.cos(1.6) / 36)


@pytest.mark.parametrize("dictionary", [fnm.Tanh(), fnm.Radial()], ids=repr)
@pytest.mark.parametrize(("order", "laplacians"), [(0, 2), (1, 1), (2, 0)])
def test_fast_laplacians_agree_with_differentiating_the_element(dictionary, order, laplacians):
    domain = fnm.Box([0, -1, 0], [1, 2, 2])
    rng = np.random.default_rng(0)
    elements = dictionary.build_elements(domain, 4, bounded=False)
    points = sample_test_points(domain, 5)
    parameters = elements.manifold.sample_parameters(rng, points[:3], 1)
    weights = rng.standard_normal((len(jets.list_partials(3, order)), 5))
    actual, expected = (
        jax.jit(lambda family=family: family.contract(parameters, points.T, weights, order, laplacians))()
        for family in (
            elements,
            CustomElements(elements.manifold, lambda theta, x: elements.element(theta, x)),
        )
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


RECTANGLE = fnm.Box([0, -1], [1, 2])
CUBOID = fnm.Box([0, -1, 0], [1, 2, 2])


def sample_family(dictionary, domain):
    """Return the elements of `dictionary`, and the parameters of four neurons."""
    elements = dictionary.build_elements(domain, 4, bounded=False)
    return elements, elements.manifold.sample_parameters(
        np.random.default_rng(0), sample_test_points(domain, 4), 8
    )


def build_fundamental_solutions(domain, anisotropic=False):
    """Return elements with k = 0 and 1, each with an exterior source and with a softened interior one."""
    d = domain.dimension
    centers = np.array([np.full(d, 0.9), np.full(d, -0.8), np.full(d, 0.1), np.full(d, -0.2)])
    columns = [centers, [0, 0, 0.4, 0.6], [0, 1, 0, 1]]
    if anisotropic:
        columns.append(np.eye(d).ravel() + np.random.default_rng(0).uniform(-0.3, 0.3, (4, d * d)))
    return FundamentalSolutions.from_domain(domain, anisotropic=anisotropic), np.column_stack(columns)


def build_boundary_layers(domain):
    parameters = [[-0.3, 0.1, -1, 0, 0, 0.2, 0.9], [0.1, 0.9, 0.6, 0.8, 0.5, 0.7, 1.2]]
    return BoundaryLayerElements.from_domain(domain), np.array(parameters)


def build_corner_powers(domain):
    parameters = [[1.1, 1.2, 2, 1.5, 0.3, 0], [-1.1, 0, -2, 0.5, 1.3, 0.7]]
    return CornerPowers.from_domain(domain), np.array(parameters)


def build_line_sources(domain):
    ends = np.array([[-0.4, -0.9, 0.1, -0.35, 0.9, -0.2]] * 4)
    return LineSourcePotentials.from_domain(domain), np.column_stack([ends, [0, 1, 3, MAX_DEGREE]])


def build_subdomain_gaussians(domain):
    elements, parameters = sample_family(fnm.Radial(), domain)
    return SubdomainElements.from_elements(elements), np.column_stack([parameters, [0, 1, 1, 0]])


def build_gaussian_ridge_union(domain):
    elements, parameters = sample_family(fnm.Radial() | fnm.Tanh(), domain)
    parameters[:, 0] = [0, 1, 1, 0]
    return elements, parameters


def compute_reference_tensors(elements, parameters, points, dimension, max_order):
    """Return the derivatives of each order by nested `jax.jacfwd`, of shape (neurons, points, d, ..., d)."""

    def differentiate_element(theta, point):
        # A coordinate beyond `dimension` is a subdomain label, which is not differentiated.
        function = lambda x: elements.element(theta, jnp.concatenate([x, point[dimension:]]))
        tensors = []
        for _ in range(max_order + 1):
            tensors.append(function(point[:dimension]))
            function = jax.jacfwd(function)
        return tensors

    compute_tensors = jax.jit(jax.vmap(jax.vmap(differentiate_element, (None, 1)), (0, None)))
    return [np.asarray(tensor) for tensor in compute_tensors(parameters, points)]


def extract_partials(tensors, dimension, order, laplacians):
    """Return the partials of one order of Δ^laplacians, of shape (neurons, partials, points)."""
    tensor = tensors[order + 2 * laplacians]
    for _ in range(laplacians):
        tensor = np.trace(tensor, axis1=-2, axis2=-1)
    return np.stack([tensor[:, :, *axes] for axes in jets.list_partials(dimension, order)], axis=1)


# Each case has a builder, a domain and the highest order. The cases of order 2 have no fast path
# above that order, except that a harmonic element returns zero for every power of the Laplacian.
DERIVATIVE_CASES = {
    "relu": (functools.partial(sample_family, fnm.ReLU(4)), RECTANGLE, 4),
    "cosine": (functools.partial(sample_family, fnm.Fourier(smoothness=1.5)), RECTANGLE, 4),
    "gaussian-3d": (functools.partial(sample_family, fnm.Radial()), CUBOID, 4),
    "fundamental-2d": (build_fundamental_solutions, RECTANGLE, 4),
    "fundamental-3d": (build_fundamental_solutions, CUBOID, 4),
    "anisotropic": (functools.partial(build_fundamental_solutions, anisotropic=True), RECTANGLE, 2),
    "boundary-layer": (build_boundary_layers, RECTANGLE, 2),
    "corner-power": (build_corner_powers, RECTANGLE, 2),
    "line-source": (build_line_sources, CUBOID, 2),
    "subdomain": (build_subdomain_gaussians, RECTANGLE, 4),
    "union": (build_gaussian_ridge_union, RECTANGLE, 4),
}


@pytest.mark.parametrize("case", DERIVATIVE_CASES)
def test_derivative_methods_agree_with_nested_jacfwd(case):
    build_family, domain, max_order = DERIVATIVE_CASES[case]
    elements, parameters = build_family(domain)
    d = domain.dimension
    points = sample_test_points(domain, 5).T
    if isinstance(elements, SubdomainElements):
        points = np.vstack([points, [0, 1, 0, 1, 1]])
    rng = np.random.default_rng(1)
    coefficients = rng.standard_normal(len(parameters))
    weights = [rng.standard_normal((len(jets.list_partials(d, order)), 5)) for order in range(max_order + 1)]
    orders = range(max_order + 1)
    derivatives = [
        (order, laplacians) for order in orders for laplacians in range((max_order - order) // 2 + 1)
    ]
    jet_orders = 0, 1, max_order

    @jax.jit
    def evaluate_methods(parameters, points):
        partials = {key: elements.partials(parameters, points, *key) for key in derivatives}
        rows = {key: elements.contract(parameters, points, weights[key[0]], *key) for key in derivatives}
        sums = {order: elements.combine(parameters, coefficients, points, order) for order in jet_orders}
        return partials, rows, sums

    partials, rows, sums = evaluate_methods(parameters, points)
    tensors = compute_reference_tensors(elements, parameters, points, d, max_order)

    def assert_close(actual, expected, total_order, label):
        # A Laplacian may cancel to zero, so the tolerance is relative to the entries of the full tensor.
        scale = np.abs(tensors[total_order]).max()
        assert scale > 0
        np.testing.assert_allclose(
            actual, expected, rtol=0, atol=1e-9 * scale, equal_nan=False, err_msg=label
        )

    for key in derivatives:
        order, laplacians = key
        expected = extract_partials(tensors, d, order, laplacians)
        assert_close(partials[key], expected, order + 2 * laplacians, f"partials{key}")
        assert_close(
            rows[key], (expected * weights[order]).sum(axis=1), order + 2 * laplacians, f"contract{key}"
        )
    for jet_order in jet_orders:
        assert len(sums[jet_order]) == jets.get_order_slice(d, jet_order).stop
        for order in range(jet_order + 1):
            actual = np.asarray(sums[jet_order])[jets.get_order_slice(d, order)]
            expected = np.tensordot(coefficients, extract_partials(tensors, d, order, 0), 1)
            assert_close(actual, expected, order, f"combine({jet_order}), order {order}")


def test_saturated_element_passes_the_smoothness_check():
    front = fnm.Dictionary(
        lambda theta, x: jnp.tanh((x[0] - theta[0]) * jnp.exp(-theta[1])), ([0, -5.3], [1, 0])
    )
    assert front.build_elements(LINE, 2, bounded=False).element(
        np.array([0.5, 0.0]), np.ones(1)
    ) == pytest.approx(np.tanh(0.5))


def test_knots_next_to_an_endpoint_are_rejected_and_moved():
    manifold = fnm.ReLU(3).build_elements(fnm.Interval(2, 5), 1, bounded=False).manifold
    near_endpoint = np.array([[1, -0.99998], [1, 0.99998]])
    resolved = np.array([[1, -0.9], [-1, 0.3], [1, 1.5]])
    neurons = np.vstack([near_endpoint, resolved])
    assert manifold.is_resolved(neurons, neurons[:0], 4480).tolist() == [False, False, True, True, True]
    np.testing.assert_allclose(
        manifold.separate_knots(neurons, 4480), [[1, -1], [1, 1], *resolved], rtol=1e-12
    )
