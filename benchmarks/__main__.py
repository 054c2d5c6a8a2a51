"""Print the benchmarks. Times are ratios to B, the time of the published algorithm in the same run."""

import argparse
import functools
import platform

import jax

from benchmarks import (
    accuracy,
    baseline,
    batches,
    grids,
    high_order,
    practical,
    products,
    real,
    sequence_race,
    spectra,
    speed,
    systems,
    tolerances,
    trust,
)
from benchmarks.eigenvalue_cases import generate_eigen_case
from benchmarks.manufactured import generate_case
from benchmarks.manufactured_features import generate_feature_case
from benchmarks.manufactured_hazards import generate_hazard_case
from benchmarks.manufactured_shapes import generate_shape_case
from benchmarks.measurement import get_device_name, run_in_fresh_process
from benchmarks.transient_cases import generate_transient_case

SUITES = {
    "speed": speed.run_suite,
    "published": accuracy.run_suite,
    "tolerances": tolerances.run_suite,
    "refined": tolerances.run_refined_suite,
    "practical": practical.run_suite,
    "real": real.run_suite,
    "ngsolve": high_order.run_suite,
    "rivals": sequence_race.run_suite,
    "products": products.run_suite,
    "trust-products": products.run_trust_suite,
    "batches": batches.run_suite,
    "grids": grids.run_suite,
    "accelerator": batches.run_accelerator_suite,
    "systems": systems.run_suite,
    "trust-systems": systems.run_trust_suite,
    "trust": functools.partial(trust.run_suite, generate_case),
    "trust-shapes": functools.partial(trust.run_suite, generate_shape_case),
    "trust-features": functools.partial(trust.run_suite, generate_feature_case),
    "trust-hazards": functools.partial(trust.run_suite, generate_hazard_case),
    "spectra": spectra.run_suite,
    "trust-eigenvalues": functools.partial(spectra.run_trust_suite, generate_eigen_case),
    "trust-time": functools.partial(spectra.run_trust_suite, generate_transient_case),
}


def main() -> None:
    """Parse the command line, measure B unless `--unit` gives it, and run the selected suites."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: speed published)")
    parser.add_argument("--only", nargs="+", default=[], metavar="CASE", help="such as P3 T12")
    parser.add_argument(
        "--seed", type=int, default=0, help="the random key of each solve; in trust, the generator's seed"
    )
    parser.add_argument("--count", type=int, default=200, help="the number of problems in trust")
    parser.add_argument("--norms", nargs="+", default=["L2", "energy"], help="the norms in trust")
    parser.add_argument("--unit", type=float, metavar="SECONDS", help="B, which is then not measured")
    options = parser.parse_args()
    unknown_suites = set(options.suites) - set(SUITES)
    if unknown_suites:
        parser.error(f"unknown suites: {', '.join(sorted(unknown_suites))}")
    device_name, _ = run_in_fresh_process(get_device_name)
    print(f"jax {jax.__version__} on {device_name}, Python {platform.python_version()}")
    if options.unit is None and options.suites != ["accelerator"]:
        (options.unit, error), _ = run_in_fresh_process(baseline.measure)
        print(f"B = {options.unit:.1f} s, for an H1 error of {error:.2e}", flush=True)
    for suite in options.suites or ["speed", "published"]:
        SUITES[suite](options)


if __name__ == "__main__":
    main()
