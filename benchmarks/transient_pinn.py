"""Physics-informed networks for D3 and D4, by DeepXDE on PyTorch. Both meet their conditions exactly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.race import pinn
from benchmarks.race.pinn import dde, torch

# The sizes of DeepXDE's example for Burgers' equation.
HIDDEN_WIDTHS = [20] * 3
POINT_COUNT = 2540
# The time limit is checked after this many L-BFGS iterations.
LBFGS_CHUNK_STEPS = 25


def _compute_string_residual(y: Any, u: Any) -> Any:
    return dde.grad.hessian(u, y, i=1, j=1) - 4 * dde.grad.hessian(u, y, i=0, j=0)


def _constrain_string(y: Any, output: Any) -> Any:
    x, t = y[:, :1], y[:, 1:]
    return torch.sin(np.pi * x) + torch.sin(4 * np.pi * x) / 2 + 4 * x * (1 - x) * t**2 * output


def _compute_burgers_residual(y: Any, u: Any) -> Any:
    slope, rate = (dde.grad.jacobian(u, y, i=0, j=axis) for axis in (0, 1))
    return rate + u * slope - 0.01 / np.pi * dde.grad.hessian(u, y, i=0, j=0)


def _constrain_burgers(y: Any, output: Any) -> Any:
    x, t = y[:, :1], y[:, 1:]
    return -torch.sin(np.pi * x) + (1 - x**2) * t * output


# The interval, the residual, and the transform of the output.
PROBLEMS = {
    "D3": ((0, 1), _compute_string_residual, _constrain_string),
    "D4": ((-1, 1), _compute_burgers_residual, _constrain_burgers),
}


def train_network(
    name: str, time_limit: float, seed: int
) -> tuple[Callable[[float, np.ndarray], np.ndarray], str]:
    """Train on 0 ≤ t ≤ 1 for `time_limit` seconds. Return u(t, points), and the step counts."""
    interval, compute_residual, constrain = PROBLEMS[name]
    dde.config.set_default_float("float64")
    dde.config.set_random_seed(seed)
    region = dde.geometry.GeometryXTime(dde.geometry.Interval(*interval), dde.geometry.TimeDomain(0, 1))
    network = dde.nn.FNN([2, *HIDDEN_WIDTHS, 1], "tanh", "Glorot normal")
    network.apply_output_transform(constrain)
    model = dde.Model(dde.data.TimePDE(region, compute_residual, [], num_domain=POINT_COUNT), network)
    dde.optimizers.LBFGS_options.update(iter_per_step=LBFGS_CHUNK_STEPS, fun_per_step=2 * LBFGS_CHUNK_STEPS)
    step_counts = []
    for optimizer, fraction in ("adam", pinn.ADAM_TIME_FRACTION), ("L-BFGS", 1 - pinn.ADAM_TIME_FRACTION):
        model.compile(optimizer, lr=pinn.LEARNING_RATE if optimizer == "adam" else None, verbose=0)
        timer = dde.callbacks.Timer(fraction * time_limit / 60)
        model.train(iterations=pinn.ADAM_STEPS, callbacks=[timer], verbose=0)
        step_counts.append(model.train_state.step - sum(step_counts))
    evaluate = lambda t, points: model.predict(np.insert(points, 1, t, axis=1))[:, 0]
    return evaluate, "{} Adam and {} L-BFGS steps".format(*step_counts)
