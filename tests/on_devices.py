"""One of the two processes of a distributed solve, which `test_batches` starts."""

import re
import sys

import jax
import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm
from tests.helpers import LINE, build_neumann_problem, compute_relative_error


def check_points_are_distributed():
    options = {"neurons": 12, "quadrature": fnm.Sobol(2**19 + 1)}
    distributed, local = (
        fnm.solve(build_neumann_problem(LINE), devices=devices, **options)
        for devices in (jax.devices(), jax.local_devices()[:1])
    )
    assert compute_relative_error(local) < 1e-3
    assert abs(compute_relative_error(distributed) / compute_relative_error(local) - 1) < 1e-3


def check_communication_is_independent_of_point_count():
    def list_collective_shapes(points):
        problem = lambda k: fnm.Elliptic(LINE, lambda x: jnp.sin(k * x[0]), reaction=1)
        options = {"neurons": 1, "quadrature": fnm.Sobol(points), "devices": jax.local_devices()}
        text = jax.jit(lambda k: fnm.solve(problem(k), **options)(0.5)).lower(1.0).compile().as_text()
        results = re.findall(r"= (.*?) (?:all-\w+|collective-permute|reduce-scatter)(?:-start)?\(", text)
        return sorted(results)

    assert list_collective_shapes(1001) == list_collective_shapes(30_001) != []


def check_members_are_distributed():
    build_problem = lambda k: fnm.Elliptic(LINE, 1, diffusion=k, boundary=fnm.Dirichlet(0))
    k = np.arange(1.0, 7.0)
    batch = fnm.solve_batch(build_problem, k, neurons=16, rtol=1e-5, devices=jax.devices())
    np.testing.assert_allclose(batch(0.5), 1 / 8 / k, rtol=1e-5)


if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    assert len(jax.devices()) == 4
    check_points_are_distributed()
    check_members_are_distributed()
    if rank == 0:
        check_communication_is_independent_of_point_count()
