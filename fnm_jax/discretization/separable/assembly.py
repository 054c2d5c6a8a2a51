"""The Galerkin system of a `SeparableForm` on a product of one-dimensional spaces."""

from collections.abc import Sequence

import numpy as np

from fnm_jax.discretization.separable.spaces import AxisSpace
from fnm_jax.discretization.separable.terms import Integral, SeparableForm, SeparableTerm
from fnm_jax.linalg.trains import algebra
from fnm_jax.linalg.trains.algebra import Train
from fnm_jax.linalg.trains.alternating import KroneckerSum, TrainSystem
from fnm_jax.linalg.trains.functions import AxisMesh, FunctionTrain

# Sums of loads and of boundary values have at most this rank.
MAX_SUM_RANK = 128
# A truncation with this tolerance removes only rounding error.
ROUNDING_RTOL = 1e-15


class ProductSpace:
    """The functions u = lifting + x. The unknown x is zero on Dirichlet faces.

    An unknown is a train of the coefficients of the eigenfunctions, so its Euclidean norm is the root mean
    square of its function. The lifting also has coefficients of the Dirichlet faces' nodal functions.

    Attributes:
        axes: the space of each axis.
        system: the equations of the unknown.
        load_error, boundary_error: the norms that truncation has removed from the load, and from the
            Dirichlet values.
    """

    def __init__(self, form: SeparableForm, meshes: Sequence[AxisMesh]) -> None:
        self.form = form
        self.meshes = meshes
        marginals = [term.coefficient.compute_marginals() for term in form.operator_terms]
        self.axes = [
            AxisSpace(form, axis, mesh, [marginal[axis] for marginal in marginals])
            for axis, mesh in enumerate(meshes)
        ]
        self._operators = [self._assemble(term) for term in form.operator_terms]
        unit_meshes = [AxisMesh(mesh.breakpoints[[0, -1]], np.zeros(1, int)) for mesh in meshes]
        loads = [[core[:, :, 0] for core in self._assemble(term, unit_meshes)] for term in form.load_terms]
        zero = [np.zeros((1, space.basis.shape[1], 1)) for space in self.axes]
        # The errors of many faces' trains would add up to a high rank, so the sum is truncated. A load on a
        # face has coefficients that do not decay, and so a norm far above that of its response.
        load_rtol = max(form.rtol / max(space.free_count for space in self.axes) ** 2, ROUNDING_RTOL)
        if any(term.coefficient.is_balanced for term in form.load_terms):
            load_rtol = ROUNDING_RTOL
        self._load, load_error = algebra.sum_trains(loads or [zero], load_rtol, MAX_SUM_RANK)
        self._lifting, self.boundary_error = self._build_lifting()
        loads = [self._load]
        if self._lifting is not None:
            negated = algebra.scale_train(self._lifting, -1)
            loads += [algebra.apply_operator(operator, negated) for operator in self._operators]
        if form.known_function is not None:
            loads += [
                algebra.scale_train(self._apply(term, form.known_function), -1) for term in form.known_terms
            ]
        operators = list(map(self._restrict, self._operators))
        preconditioner = self._build_preconditioner()
        if form.has_null_space:
            means = [space.mesh.mode_means @ space.basis for space in self.axes]
            penalty = [np.outer(mean, mean)[None, :, :, None] for mean in means]
            operators.append(algebra.scale_train(penalty, preconditioner.min_eigenvalue))
        load, lifting_error = algebra.sum_trains(
            list(map(self._restrict, loads)), ROUNDING_RTOL, MAX_SUM_RANK
        )
        self.load_error = load_error + lifting_error
        self.system = TrainSystem(operators, [load], preconditioner)

    @property
    def point_count(self) -> int:
        """The number of nodes in the one-dimensional rules together."""
        return sum(len(space.points) for space in self.axes)

    def estimate_resonance_factor(self) -> float:
        """Return how much a negative reaction amplifies the preconditioner's inverse, by separation."""
        preconditioner = self.system.preconditioner
        distance = preconditioner.find_spectral_distance(max(0.0, -self._compute_min_reaction()))
        return preconditioner.min_eigenvalue / max(distance, ROUNDING_RTOL * preconditioner.min_eigenvalue)

    def assemble_operator(self, term: SeparableTerm) -> Train:
        """Return the operator of `term` on the unknowns."""
        return self._restrict(self._assemble(term))

    def interpolate(self, function: FunctionTrain) -> Train:
        """Return the unknown whose function equals `function` at all nodes off the Dirichlet faces."""
        cores = self._interpolate_nodes(function)
        return self._restrict(
            cores if self._lifting is None else algebra.subtract_trains(cores, self._lifting)
        )

    def evaluate_eigenfunctions(self, points: np.ndarray) -> list[np.ndarray]:
        """Return each axis's eigenfunctions at `points` of shape (points, d), as (points, functions)."""
        pairs = zip(self.axes, points.T, strict=True)
        return [axis.mesh.evaluate_modes(x) @ axis.basis[:, : axis.free_count] for axis, x in pairs]

    def build_zero(self) -> Train:
        return [np.zeros((1, space.free_count, 1)) for space in self.axes]

    def build_function(self, unknown: Train) -> FunctionTrain:
        cores = algebra.transform_modes([space.basis[:, : space.free_count] for space in self.axes], unknown)
        if self._lifting is not None:
            lifting = algebra.transform_modes([space.basis for space in self.axes], self._lifting)
            cores = algebra.add_trains(cores, lifting)
        return FunctionTrain(self.meshes, cores)

    def apply_to_remainder(self, term: SeparableTerm, function: FunctionTrain) -> Train:
        """Return the load that the operator of `term` gives for `function` minus the lifting."""
        if self._lifting is not None:
            function = function.subtract(self.build_function(self.build_zero()))
        return algebra.truncate(self._restrict(self._apply(term, function)), rtol=ROUNDING_RTOL)

    def compute_objective(self, function: FunctionTrain) -> float:
        """Return the problem's energy per volume. That of a fit includes the target's constant term."""
        quadratic, load = self.compute_energies(function)
        targets = [] if self.form.min_diffusion else self.form.load_terms
        return (
            quadratic / 2
            - load
            + sum(term.build_scaled_coefficient().compute_norm() ** 2 / 2 for term in targets)
        )

    def compute_energies(self, function: FunctionTrain) -> tuple[float, float]:
        """Return the bilinear form a(u, u) and the load of u, per volume, for u in this space."""
        cores = algebra.orthogonalize(self._interpolate_nodes(function))
        products = (algebra.apply_operator(operator, cores) for operator in self._operators)
        quadratic = sum(algebra.compute_inner_product(cores, product) for product in products)
        return quadratic, algebra.compute_inner_product(cores, self._load)

    def _interpolate_nodes(self, function: FunctionTrain, masks: Sequence[np.ndarray] | None = None) -> Train:
        """Return the coefficients of the interpolant, after multiplying each axis's values by its mask."""
        return [
            (space.interpolation * (1 if masks is None else masks[axis]))
            @ function.evaluate_core(axis, space.nodes)
            for axis, space in enumerate(self.axes)
        ]

    def _restrict(self, train: Train) -> Train:
        """Drop the nodal functions of the Dirichlet faces from a train or an operator."""
        return [
            np.ascontiguousarray(core[:, *[slice(space.free_count)] * (core.ndim - 2)])
            for space, core in zip(self.axes, train, strict=True)
        ]

    def _apply(self, term: SeparableTerm, function: FunctionTrain) -> Train:
        return algebra.apply_operator(self._assemble(term, function.meshes), function.cores)

    def _assemble(self, term: SeparableTerm, trial_meshes: Sequence[AxisMesh] | None = None) -> Train:
        """Return the operator of `term`, whose columns are the basis or else the modes of `trial_meshes`.

        The rank index is a pair: whether the one weighted integral has occurred, and the coefficient's index.
        """
        first_axis, last_axis = np.flatnonzero(term.weights.any(axis=1))[[0, -1]]
        list_states = lambda axis: [0] * int(axis <= last_axis) + [1] * int(axis > first_axis)
        cores = []
        for axis, space in enumerate(self.axes):
            coefficient = term.coefficient.evaluate_core(axis, space.points)
            trials = space.values, space.derivatives
            if trial_meshes is not None:
                modes = trial_meshes[axis].evaluate_modes(space.points)
                trials = modes, modes @ trial_meshes[axis].derivative_matrix
            unweighted = Integral.TEST_DERIVATIVE if axis == term.test_axis else Integral.MASS
            passing = _integrate(space, coefficient, unweighted, trials)
            weighted = np.zeros_like(passing)
            for index in np.flatnonzero(term.weights[axis]):
                weighted += term.weights[axis, index] * _integrate(
                    space, coefficient, Integral(index), trials
                )
            blocks = [[passing, weighted], [np.zeros_like(passing), passing]]
            rows = [[blocks[left][right] for right in list_states(axis + 1)] for left in list_states(axis)]
            cores.append(np.concatenate([np.concatenate(row, axis=3) for row in rows]))
        return cores

    def _build_lifting(self) -> tuple[Train | None, float]:
        """Return a function with the Dirichlet values, or None for zero, and its truncation error.

        It is the first condition's train, which is smooth inside the box, with the nodal values on the faces
        of each other condition replaced.
        """
        if not self.form.has_dirichlet_values:
            return None, 0.0
        first_train = self.form.dirichlet[0].approximation.train
        parts = [self._interpolate_nodes(first_train)]
        is_unassigned = [np.ones(len(space.nodes)) for space in self.axes]
        for faces, approximation in self.form.dirichlet:
            was_unassigned = [mask.copy() for mask in is_unassigned]
            for mask, is_face in zip(is_unassigned, faces, strict=True):
                mask[[0, -1]] *= ~is_face
            if approximation.train is not first_train:
                difference = approximation.train.subtract(first_train)
                before, after = (
                    self._interpolate_nodes(difference, masks) for masks in (was_unassigned, is_unassigned)
                )
                parts.append(algebra.subtract_trains(before, after))
        return algebra.sum_trains(parts, ROUNDING_RTOL, MAX_SUM_RANK)

    def _compute_min_reaction(self) -> float:
        """Return the minimum of the best additive approximation of the reaction."""
        mean_reaction = sum(term.compute_mean() for term in self.form.operator_terms)
        return mean_reaction - sum(mean_reaction - space.min_reaction for space in self.axes)

    def _build_preconditioner(self) -> KroneckerSum:
        diagonals = [space.eigenvalues for space in self.axes]
        diagonals[0] = diagonals[0] + max(self._compute_min_reaction(), self.form.min_reaction, 0.0)
        if self.form.has_null_space:
            return KroneckerSum(diagonals, min(diagonal[1] for diagonal in diagonals))
        return KroneckerSum(diagonals, sum(diagonal.min() for diagonal in diagonals))


def _integrate(
    space: AxisSpace, coefficient: np.ndarray, integral: Integral, trials: tuple[np.ndarray, np.ndarray]
) -> np.ndarray:
    """Return an operator core.

    Args:
        space: has the test functions and the rule.
        coefficient: shape (left rank, `space.points`, right rank).
        integral: what to integrate.
        trials: the values and the derivatives of the trial functions, each of shape (points, functions).
    """
    rows = {Integral.LOWER_FACE: slice(-2, -1), Integral.UPPER_FACE: slice(-1, None)}.get(integral, slice(-2))
    tests = space.derivatives if integral in (Integral.TEST_DERIVATIVE, Integral.STIFFNESS) else space.values
    columns = trials[integral in (Integral.TRIAL_DERIVATIVE, Integral.STIFFNESS)]
    weighted = coefficient[:, rows] * space.weights[None, rows, None]
    weighted_columns = weighted.swapaxes(1, 2)[..., None] * columns[None, None, rows]
    return (tests[rows].T @ weighted_columns).transpose(0, 2, 3, 1)
