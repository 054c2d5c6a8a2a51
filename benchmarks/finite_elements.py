"""Time scikit-fem on T2 and T3, whose time limits are fractions of its time."""

import numpy as np

from benchmarks.measurement import time_call


def measure_time_limit(name: str) -> float:
    """Return the time limit in seconds of the case `name`, which is "T2" or "T3"."""
    time_fraction, dimension, wavenumber = {"T2": (1 / 4, 2, 2), "T3": (1 / 2, 3, 1)}[name]
    return time_fraction * min(
        time_call(lambda: _solve_cosine_problem(dimension, wavenumber))[1] for _ in range(2)
    )


def _solve_cosine_problem(dimension: int, wavenumber: int) -> np.ndarray:
    """Solve by P4 triangles on a 64² grid (direct), or by Q2 hexahedra on a 16³ grid (multigrid)."""
    import pyamg  # This is in the `benchmarks` extra, and only these two cases need it.
    import skfem
    from skfem.helpers import dot, grad

    if dimension == 2:
        basis = skfem.Basis(skfem.MeshTri.init_tensor(*[np.linspace(0, 1, 65)] * 2), skfem.ElementTriP4())
    else:
        mesh = skfem.MeshHex.init_tensor(*[np.linspace(0, 1, 17)] * 3)
        basis = skfem.Basis(mesh, skfem.ElementHex2(), intorder=4)
    source = lambda x: (
        (1 + dimension * (wavenumber * np.pi) ** 2) * np.cos(wavenumber * np.pi * x).prod(axis=0)
    )
    matrix = skfem.BilinearForm(lambda u, v, _: dot(grad(u), grad(v)) + u * v).assemble(basis)
    load = skfem.LinearForm(lambda v, w: source(w.x) * v).assemble(basis)
    if dimension == 2:
        return skfem.solve(matrix, load)
    return pyamg.smoothed_aggregation_solver(matrix).solve(load, tol=1e-8, accel="cg")
