"""Analysis of whether a problem has a valid strong form, and on which subdomains."""

import copy
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnm_jax.domains.ball import Ball
from fnm_jax.domains.box import Box
from fnm_jax.domains.components import find_connected_components
from fnm_jax.domains.domain import Domain
from fnm_jax.domains.shape import Shape
from fnm_jax.domains.slit_mesh import SlitMesh, remove_slits
from fnm_jax.inputs import data
from fnm_jax.inputs.data import Data
from fnm_jax.inputs.density import Density
from fnm_jax.problems.boundary import sample_traces
from fnm_jax.problems.elliptic import Elliptic
from fnm_jax.problems.energy import Energy
from fnm_jax.problems.features.problem_search import find_small_features
from fnm_jax.problems.features.search import MAX_ASPECT_RATIO, SmallFeature
from fnm_jax.problems.fit import Fit
from fnm_jax.problems.interfaces import find_jump_regions, find_slit_half_spaces
from fnm_jax.problems.partition import Partition, split_domain
from fnm_jax.problems.piecewise import Piecewise, resolve_pieces_at_points
from fnm_jax.problems.problem import Problem
from fnm_jax.problems.slits import split_slit_mesh
from fnm_jax.problems.smoothness import (
    SEGMENT_COUNT,
    has_branches,
    is_traceable,
    measure_roughness,
    measure_value_roughness,
)
from fnm_jax.problems.systems.problem import SystemProblem
from fnm_jax.quadrature.automatic import PROBE_RULE
from fnm_jax.quadrature.monte_carlo import MonteCarlo
from fnm_jax.runtime.compiled import get_machine_epsilon
from fnm_jax.strong_form.junctions import Junctions, find_free_junctions
from fnm_jax.strong_form.loads import Loads, classify_point_loads, is_inside
from fnm_jax.strong_form.operators import is_anisotropic
from fnm_jax.strong_form.systems.structure import SystemStructure

# The points at which a coefficient is tested for being constant on a subdomain.
CONSTANCY_RULE = MonteCarlo(2**14)
# Limit on the number of third partials in the shear condition.
MAX_SHEAR_PARTIALS = 2**13
# Discontinuities of plain functions are located up to this dimension.
MAX_SEARCHED_DIMENSIONS = 3
# The number of line segments along which a source, reaction or target is searched for discontinuities.
SOURCE_SEGMENT_COUNT = 512
# The least number of points on which a solve that is not graded is validated.
MIN_VALIDATION_POINTS = 2**12
# The error of a gradient from finite differences.
FINITE_DIFFERENCE_ERROR = 1e-9


class CollocationUnavailableError(ValueError):
    """The problem and the options have no strong form that can be trusted. The message says why."""


class StrongFormAnalysis(NamedTuple):
    """The data from which the collocation equations of a problem are built."""

    problem: Problem  # the input problem, possibly with its diffusion converted to Piecewise
    partition: Partition | None
    loads: Loads
    junctions: Junctions | None
    density: Density | None
    boundary_densities: tuple[Density, ...]
    uses_finite_differences: bool  # whether JAX cannot differentiate the diffusion
    anisotropic: bool | None = None  # None: determined from the sampled diffusion, which is also validated
    features: tuple[SmallFeature, ...] = ()  # the small features of the data
    enclosed_features: tuple[SmallFeature, ...] = ()  # those of them that are subdomains
    structure: SystemStructure | None = None  # of a `SystemProblem`

    @property
    def linear(self) -> bool:
        return self.structure.is_linear if self.structure else not (self.density or self.boundary_densities)

    @property
    def has_interfaces(self) -> bool:
        """Whether there are several subdomains. A system has a `partition` even on one."""
        return self.partition is not None and len(self.partition) > 1


def analyze_strong_form(
    problem: Problem,
    roughness: float,
    has_jumps: bool,
    rtol: float,
    features: Sequence[SmallFeature] | None = None,
) -> StrongFormAnalysis:
    """Determine the subdomains, point loads and densities of the strong form.

    Args:
        problem: The problem to analyze.
        roughness: The roughness of the leading coefficient over the whole domain.
        has_jumps: Whether the leading coefficient is discontinuous.
        rtol: The relative tolerance of the solve.
        features: The small features of the data, from a caller that grades its points toward them. With None
            they are searched for here, and each must be a subdomain or large enough for uniform points.

    Raises:
        CollocationUnavailableError: the problem has no strong form.
    """
    domain = problem.domain
    d = problem.domain.dimension
    m = problem.half_order
    max_roughness = max(rtol / 10, 1e-10, 1e3 * get_machine_epsilon())
    density = problem.trace_density() if isinstance(problem, Energy) else None
    if density and (m > 1 or has_branches(lambda x: density(x, x[0], x), d)):
        raise CollocationUnavailableError(
            "an Energy must be of order 2, with a `density` that has no branches"
        )
    is_graded = features is not None
    features = tuple(find_small_features(problem) if features is None else features)
    leading_names = [name for name, _ in _list_leading_coefficients(problem)]
    diffusion_features = [feature for feature in features if feature.name in leading_names]
    has_jumps = has_jumps or any(feature.is_jump for feature in diffusion_features)
    regions = [*_find_discontinuity_regions(problem, has_jumps, features)]
    if isinstance(domain, Shape) and d <= MAX_SEARCHED_DIMENSIONS:
        regions += [
            feature.region for feature in features if feature.region and feature.region not in regions
        ]
    if regions and not isinstance(domain, Shape):
        raise CollocationUnavailableError(
            "discontinuous data needs a `domain` that can be split into subdomains; a custom one cannot"
        )
    # Several data often share their regions.
    regions = list(dict.fromkeys(regions))
    subdomains = (
        split_slit_mesh(domain, regions) if isinstance(domain, SlitMesh) else split_domain(domain, regions)
    )
    enclosed_features = tuple(feature for feature in features if _is_enclosed(feature, regions, domain))
    for feature in features:
        is_hidden = not (is_graded or feature.is_sampled_by(MIN_VALIDATION_POINTS))
        if feature not in enclosed_features and (
            is_hidden or (feature.is_jump and feature in diffusion_features)
        ):
            raise CollocationUnavailableError(
                f"{feature}, which is not a box, a ball or a region of a Piecewise"
            )
    if isinstance(problem, Elliptic) and not roughness <= max_roughness:
        has_peaks = not all(feature.is_jump for feature in diffusion_features)
        if len(subdomains) > 1 and not has_peaks and not isinstance(problem.diffusion, Piecewise | dict):
            problem, subdomains = _convert_to_piecewise(problem, subdomains)
        if not _measure_subdomain_roughness(problem, subdomains) <= max_roughness:
            raise CollocationUnavailableError(
                "`diffusion` may jump only at the regions of a Piecewise, or at planes and spheres"
            )
    if (
        isinstance(problem, SystemProblem)
        and not _measure_subdomain_roughness(problem, subdomains) <= max_roughness
    ):
        names = " and ".join(f"`{name}`" for name in dict.fromkeys(leading_names))
        raise CollocationUnavailableError(
            f"{names} must be written with jax.numpy, and may jump only at planes, spheres or a Piecewise"
        )
    if m == 1 and d in (2, 3) and not isinstance(domain, Box | Ball):
        half_spaces = find_slit_half_spaces(remove_slits(domain))
        if half_spaces:
            subdomains = [part for subdomain in subdomains for part in split_domain(subdomain, half_spaces)]
    partition = Partition(domain, subdomains) if len(subdomains) > 1 else None
    if isinstance(problem, SystemProblem):
        partition = problem.build_partition(subdomains)
    loads = classify_point_loads(problem, subdomains)
    if isinstance(problem, SystemProblem) and loads is not None and loads.nodal:
        raise CollocationUnavailableError("a PointLoad lies on an end of the interval or on an interface")
    if loads is None:
        raise CollocationUnavailableError(
            "a PointLoad lies on an interface, on a periodic face, or on an edge or corner"
        )
    if (
        isinstance(problem, Elliptic)
        and m > 1
        and not _has_natural_conditions(problem, partition, roughness <= max_roughness)
    ):
        raise CollocationUnavailableError(
            "this `diffusion` and these conditions have no strong form at this `order`"
        )
    uses_finite_differences = (
        isinstance(problem, Elliptic)
        and not roughness <= max_roughness
        and not isinstance(problem.diffusion, Piecewise)
        and not is_traceable(problem.diffusion, d)
    )
    return StrongFormAnalysis(
        problem,
        partition,
        loads,
        find_free_junctions(problem, partition) if partition and (m, d) == (2, 2) else None,
        density,
        tuple(part.trace_density(d) for part in problem.boundary_energies),
        uses_finite_differences,
        features=features,
        enclosed_features=enclosed_features,
    )


def _is_enclosed(feature: SmallFeature, regions: Sequence[Domain], domain: Domain) -> bool:
    """Return whether the boundaries of `regions` separate `feature` from the rest of `domain`."""
    if feature.is_boundary or not feature.is_jump:
        return False
    if feature.region is not None:
        return feature.region in regions
    steps = np.diag(feature.widths)
    points = np.vstack([feature.center, feature.center - steps, feature.center + steps])
    memberships = np.reshape([region.inside(points) for region in regions], (-1, len(points)))
    is_separated = (memberships[:, 1:] != memberships[:, :1]).any(axis=0).reshape(2, -1)
    # A hole or the boundary may end it on one side.
    is_closed = is_separated | ~domain.inside(points[1:]).reshape(2, -1)
    is_thin = feature.widths <= MAX_ASPECT_RATIO * feature.widths.min()
    return bool((is_thin & is_closed.all(axis=0) & is_separated.any(axis=0)).any())


def _find_discontinuity_regions(
    problem: Problem, jumps: bool, features: Sequence[SmallFeature]
) -> Iterator[Domain]:
    """Yield the regions at whose boundaries the data of `problem` is discontinuous."""
    domain = problem.domain
    get_features = lambda name: [feature for feature in features if feature.name == name]
    named_data = list[tuple[str, Data]]()
    is_searchable = domain.dimension <= MAX_SEARCHED_DIMENSIONS
    if isinstance(problem, SystemProblem):
        named_data = problem.list_interior_data()
    elif isinstance(problem, Fit):
        named_data = [("target", problem.target)]
    elif isinstance(problem, Elliptic):
        named_data = [
            ("reaction", problem.reaction),
            *((problem.source_name, field) for field in problem.sources),
        ]
        for name, field in *_list_leading_coefficients(problem), ("advection", problem.advection):
            yield from _iterate_piecewise_regions(name, field, domain)
        if jumps and is_searchable and not isinstance(problem.diffusion, Piecewise):
            yield from find_jump_regions(
                lambda points: problem.sample_diffusion_factor(points).reshape(-1, len(points)).T,
                domain,
                SEGMENT_COUNT,
                get_features(problem.diffusion_name),
            )
    for name, field in named_data:
        yield from _iterate_piecewise_regions(name, field, domain)
        if is_searchable and not isinstance(field, Piecewise) and has_branches(field, domain.dimension):
            evaluate_field = functools.partial(data.sample_entries, name, field)
            yield from find_jump_regions(evaluate_field, domain, SOURCE_SEGMENT_COUNT, get_features(name))


def _iterate_piecewise_regions(name: str, field: Data, domain: Domain) -> Iterator[Domain]:
    if isinstance(field, Piecewise):
        field.compute_value_indices(name, domain.center[None])
        yield from field.regions
        for value in field.values:
            yield from _iterate_piecewise_regions(name, value, domain)


def _list_leading_coefficients(problem: Problem) -> list[tuple[str, Data]]:
    """Return the data that the strong form differentiates, with its argument names."""
    if not isinstance(problem, Elliptic):
        return problem.list_leading_data() if isinstance(problem, SystemProblem) else []
    fields = problem.diffusion.values() if isinstance(problem.diffusion, dict) else [problem.diffusion]
    return [(problem.diffusion_name, field) for field in fields]


def _convert_to_piecewise(problem: Elliptic, subdomains: list[Domain]) -> tuple[Elliptic, list[Domain]]:
    """Convert a diffusion that is constant on each subdomain to Piecewise, and merge equal subdomains.

    Such a diffusion needs no derivative, so it may be any Python function.
    """
    rng = np.random.default_rng(0)
    d = problem.domain.dimension
    name = problem.diffusion_name
    groups = dict[bytes, list[Domain]]()
    constants = list[tuple[Domain, Data]]()
    for subdomain in subdomains:
        points = CONSTANCY_RULE.interior(subdomain, rng).points
        values = data.sample(name, problem.diffusion, points, (), (d, d))
        if (values != values[0]).any():
            return problem, subdomains
        constants.append((subdomain, values[0]))
        lower_order_values = np.array(
            [problem.sample_source(points), data.sample("reaction", problem.reaction, points)]
        )
        is_constant = problem.advection is None and (lower_order_values == lower_order_values[:, :1]).all()
        key = values[0].tobytes() + (lower_order_values[:, 0] if is_constant else points).tobytes()
        groups.setdefault(key, []).append(subdomain)
    converted = copy.copy(problem)
    converted.diffusion = Piecewise(constants[:-1], constants[-1][1])
    if problem.domain.slit_charts:
        return converted, subdomains  # a merge would join the two sides of a slit
    return converted, [part for group in groups.values() for part in _merge_adjacent(group)]


def _merge_adjacent(subdomains: list[Domain]) -> list[Domain]:
    """Merge adjacent subdomains. Adjacency is known only in 2D; elsewhere they stay separate."""
    if subdomains[0].dimension != 2:
        return subdomains
    return find_connected_components(functools.reduce(operator.or_, subdomains), subdomains[0].center)


def _measure_subdomain_roughness(problem: Problem, subdomains: list[Domain]) -> float:
    """Return the largest roughness of the leading coefficient within any subdomain."""
    max_roughness = 0.0
    rng = np.random.default_rng(0)
    points = np.array([MonteCarlo(64).interior(subdomain, rng).points[0] for subdomain in subdomains])
    for name, field in _list_leading_coefficients(problem):
        may_branch = len(subdomains) > 1 and not isinstance(field, Piecewise)
        coefficients = resolve_pieces_at_points(name, field, points)
        for subdomain, point, coefficient in zip(subdomains, points[:, None], coefficients, strict=True):
            if is_traceable(coefficient, subdomain.dimension):
                max_roughness = max(
                    max_roughness,
                    measure_roughness(coefficient, subdomain, problem.half_order, may_branch=may_branch),
                )
            elif (
                isinstance(problem, Elliptic)
                and problem.half_order == 1
                and not is_anisotropic(problem, point)
                and coefficient is problem.diffusion
            ):
                max_roughness = max(
                    max_roughness,
                    measure_value_roughness("diffusion", coefficient, subdomain),
                    FINITE_DIFFERENCE_ERROR,
                )
            else:
                return np.inf
    return max_roughness


def _has_natural_conditions(problem: Elliptic, partition: Partition | None, is_smooth: bool) -> bool:
    """Return whether all natural conditions on boundaries, interfaces and corners are known, at order ≥ 4.

    A coefficient that is discontinuous where subdomains meet at a corner produces an unknown corner force.
    """
    domain = problem.domain
    m = problem.half_order
    nodes = PROBE_RULE.boundary(domain, np.random.default_rng(0))
    essential = sample_traces(problem.boundary, domain, nodes, m).essential > 0
    if isinstance(problem.diffusion, dict) or math.comb(domain.dimension + 2, 3) > MAX_SHEAR_PARTIALS:
        return False
    if m > 2:
        return bool(essential.all()) and not callable(problem.diffusion) and partition is None
    is_constrained = essential[0] | problem.is_periodic(nodes)
    if domain.dimension == 1:
        return True
    if partition is not None and not (is_smooth and domain.dimension == 2 and not problem.periodic_axes):
        if domain.dimension > 2 or not is_constrained.all():
            return False
        return not any(
            is_inside(point, [domain])
            for subdomain in partition.subdomains
            for point in subdomain.find_corners().points
        )
    if domain.dimension == 2 or is_constrained.all() or isinstance(domain, Ball):
        return True
    # On a face that is only partly Dirichlet, the free edges are unknown.
    return (
        isinstance(domain, Box)
        and not np.intersect1d(nodes.charts[is_constrained], nodes.charts[~is_constrained]).size
    )
