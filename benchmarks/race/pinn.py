"""Train a physics-informed neural network with DeepXDE on PyTorch, by Adam and then by L-BFGS."""

import functools
import os
from typing import Any

import numpy as np

from benchmarks.race.collocation import (
    CollocationBlock,
    OperatorTerm,
    collocate_equation,
    require_strong_form,
)
from benchmarks.race.equation import ScaledEquation
from benchmarks.race.problems import RaceCase
from benchmarks.race.records import PINN, Run, Stopwatch

os.environ["DDE_BACKEND"] = "pytorch"  # If this is unset, DeepXDE writes a configuration file to $HOME.

import deepxde as dde  # noqa: E402
import torch  # noqa: E402

ADAM_STEPS = 15_000
LEARNING_RATE = 1e-3
# Fourth derivatives make each step so expensive that a smaller network is more accurate within the limit.
LAYER_WIDTHS_BY_ORDER = {2: [50] * 4, 4: [20] * 3}
# The numbers of interior and boundary points.
POINT_COUNTS_BY_DIMENSION = {1: (128, 2), 2: (1200, 240)}
DEFAULT_POINT_COUNTS = (2400, 600)
BOUNDARY_WEIGHT = 100.0
# Adam stops at this fraction of the time limit. L-BFGS, which reduces the error most, gets the remainder.
ADAM_TIME_FRACTION = 2 / 3
# DeepXDE calls callbacks only between chunks of L-BFGS iterations, by default 1000. The chunks are shortened
# to about this fraction of the time limit.
LBFGS_CHUNK_TIME_FRACTION = 1 / 20
MIN_LBFGS_CHUNK_STEPS = 4
MAX_LBFGS_CHUNK_STEPS = 1000


def run_contestant(case: RaceCase, time_limit: float, seed: int) -> list[Run]:
    """Train for up to `time_limit` seconds. Return a run at each doubling of the time, and a final run."""
    equation = ScaledEquation(case)
    require_strong_form(equation)
    blocks = collocate_equation(
        equation, *POINT_COUNTS_BY_DIMENSION.get(case.dimension, DEFAULT_POINT_COUNTS), seed
    )
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    model = _build_model(equation, blocks)
    loss_weights = [1.0] + [BOUNDARY_WEIGHT] * (len(blocks) - 1)
    model.compile("adam", lr=LEARNING_RATE, loss_weights=loss_weights, verbose=0)
    monitor = _ErrorMonitor(equation, ADAM_TIME_FRACTION * time_limit)
    model.train(iterations=ADAM_STEPS, callbacks=[monitor], verbose=0)
    monitor.adam_steps = model.train_state.step
    monitor.deadline = time_limit
    steps_within_limit = time_limit / monitor.stopwatch.seconds * monitor.adam_steps
    chunk_steps = int(
        np.clip(LBFGS_CHUNK_TIME_FRACTION * steps_within_limit, MIN_LBFGS_CHUNK_STEPS, MAX_LBFGS_CHUNK_STEPS)
    )
    dde.optimizers.LBFGS_options.update(iter_per_step=chunk_steps, fun_per_step=2 * chunk_steps)
    model.compile("L-BFGS", loss_weights=loss_weights, verbose=0)
    model.train(callbacks=[monitor], verbose=0)
    monitor.record_run()
    return monitor.runs


def _build_model(equation: ScaledEquation, blocks: list[CollocationBlock]) -> Any:
    """Build the DeepXDE model. Its output and residuals are scaled by the solution's standard deviation."""
    mean = equation.case.exact_values.mean()
    solution_std = equation.case.exact_values.std()
    interior_block, *boundary_blocks = blocks
    # DeepXDE evaluates each operator on all points, boundary points first, and then slices the result.
    total_point_count = sum(len(block.points) for block in blocks)
    *boundary_offsets, interior_offset = np.cumsum([0, *(len(block.points) for block in boundary_blocks)])
    get_scaled_target = lambda block: block.target[:, None] / solution_std
    conditions = [
        dde.icbc.PointSetOperatorBC(
            block.points,
            get_scaled_target(block),
            _BlockOperator(block, start, total_point_count, solution_std).evaluate_on_boundary,
        )
        for block, start in zip(boundary_blocks, boundary_offsets, strict=True)
    ]
    operator = _BlockOperator(interior_block, interior_offset, total_point_count, solution_std)
    target = _pad_rows(get_scaled_target(interior_block), interior_offset, total_point_count)
    box = dde.geometry.Hypercube(
        *equation.to_scaled(np.array([equation.domain.lower, equation.domain.upper]))
    )
    data = dde.data.PDE(box, lambda y, u: operator(y, u) - target, conditions, anchors=interior_block.points)
    net = dde.nn.FNN(
        [equation.dimension, *LAYER_WIDTHS_BY_ORDER[equation.order], 1], "tanh", "Glorot uniform"
    )
    net.apply_output_transform(lambda _, output: mean + solution_std * output)
    return dde.Model(data, net)


def _pad_rows(array: np.ndarray, start: int, total_point_count: int) -> Any:
    """Return a zero tensor with `total_point_count` rows that holds `array` from row `start` on."""
    padded = np.zeros((total_point_count, *array.shape[1:]))
    padded[start : start + len(array)] = array
    return torch.as_tensor(padded)


class _BlockOperator:
    """This class applies the operator of one block to the network. It is zero at the other points."""

    def __init__(
        self, block: CollocationBlock, start: int, total_point_count: int, solution_std: float
    ) -> None:
        pad = lambda array: None if array is None else _pad_rows(array, start, total_point_count)
        self.terms = [
            OperatorTerm(
                pad(term.weight[:, None] / solution_std),
                term.laplacian_count,
                (*map(pad, term.directions),),
                pad(term.matrix),
            )
            for term in block.terms
        ]
        self.sinh_coefficient = block.sinh_coefficient / solution_std

    def __call__(self, y: Any, u: Any) -> Any:
        linear = sum(term.weight * _compute_derivative(term, y, u) for term in self.terms)
        return linear + self.sinh_coefficient * torch.sinh(u) if self.sinh_coefficient else linear

    def evaluate_on_boundary(self, y: Any, u: Any, _: np.ndarray) -> Any:
        return self(y, u)


def _compute_derivative(term: OperatorTerm, y: Any, u: Any) -> Any:
    """Return the derivative of `u` that `term` specifies, without its weight, of shape (points, 1)."""
    for _ in range(term.laplacian_count):
        u = _compute_laplacian(y, u)
    for direction in term.directions:
        u = (dde.grad.jacobian(u, y, i=0) * direction).sum(dim=1, keepdim=True)
    if term.matrix is None:
        return u
    hessian_rows = (
        dde.grad.hessian(u, y, i=None, j=axis) * term.matrix[:, axis] for axis in range(y.shape[1])
    )
    return sum(hessian_rows).sum(dim=1, keepdim=True)


@functools.lru_cache(2)  # DeepXDE reuses derivatives only between calls with the identical tensor object.
def _compute_laplacian(y: Any, u: Any) -> Any:
    return sum(dde.grad.hessian(u, y, i=axis, j=axis) for axis in range(y.shape[1]))


class _ErrorMonitor(dde.callbacks.Callback):
    """This callback records errors and enforces the deadline. Measuring the error is not timed."""

    def __init__(self, equation: ScaledEquation, deadline: float) -> None:
        super().__init__()
        self.equation = equation
        self.deadline = deadline
        self.adam_steps = ADAM_STEPS
        self.runs: list[Run] = []
        self.stopwatch = Stopwatch()

    def on_epoch_end(self) -> None:
        if self.stopwatch.seconds > self.deadline:
            self.model.stop_training = True
        elif self.stopwatch.seconds > (2 * self.runs[-1].seconds if self.runs else 0.5):
            self.record_run()

    def record_run(self) -> None:
        with self.stopwatch.pause():
            seconds = self.stopwatch.seconds
            steps = self.model.train_state.step
            error = self.equation.case.compute_error(self.model.predict(self.equation.points)[:, 0])
            adam_steps = min(steps, self.adam_steps)
            setting = f"{adam_steps} Adam and {steps - adam_steps} L-BFGS steps"
            self.runs.append(
                Run(PINN, setting, sum(LAYER_WIDTHS_BY_ORDER[self.equation.order]), error, seconds)
            )
