"""`python -m fnm_jax`: one real solve, with its convergence table."""

import argparse
import signal
import time

import jax
import jax.numpy as jnp

import fnm_jax as fnm


def main() -> None:
    argparse.ArgumentParser(prog="python -m fnm_jax", description=__doc__).parse_args()
    jax.config.update("jax_enable_x64", True)
    exact = lambda x: jnp.prod(jnp.cos(jnp.pi * x))
    problem = fnm.Elliptic(fnm.Box([0] * 3, [1] * 3), lambda x: (1 + 3 * jnp.pi**2) * exact(x), reaction=1)
    print("Solving -laplace(u) + u = f on the unit cube, with zero flux, by 128 ReLU^3 neurons.")
    start, device = time.perf_counter(), jax.devices()[0].device_kind
    u = fnm.solve(problem, neurons=128, dictionary=fnm.ReLU(3))
    print(f"That took {time.perf_counter() - start:.1f} s on {device}, with compilation.\n")
    print(f"{'neurons':>7}  {'H1 error':>9}  {'L2 error':>9}  {'relative L2':>11}  {'its estimate':>12}")
    for neurons in (16, 32, 64, 128):
        iterate = u.history.at(neurons)
        h1, l2 = iterate.error(exact, "H1"), iterate.error(exact)
        relative = l2 / 0.5**1.5  # the exact solution's norm
        print(f"{iterate.neurons:7d}  {h1:9.2e}  {l2:9.2e}  {relative:11.2e}  {iterate.error_estimate:12.2e}")


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):  # Windows has none
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly when the reader does, as under `| head`
    main()
