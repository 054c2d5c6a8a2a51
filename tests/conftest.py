import atexit
import gc
import os
import shutil
import tempfile

import hypothesis
import jax
import pytest
import threadpoolctl

# This import also loads the BLAS libraries whose threads are limited below.
from fnm_jax.runtime.mappings import measure_map_fraction

# Compilation dominates the time of the tests. Subprocesses inherit these settings.
XLA_FLAGS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
if jax.__version_info__ >= (0, 12, 2):  # XLA aborts on a flag that it does not know
    XLA_FLAGS["xla_cpu_use_new_xtile_lowering"] = False
    XLA_FLAGS["xla_backend_extra_options"] = "xla_cpu_optimize_for_size,xla_cpu_disable_loop_unrolling"
os.environ.setdefault("XLA_FLAGS", " ".join(f"--{name}={value}".lower() for name, value in XLA_FLAGS.items()))
if "PYTEST_XDIST_WORKER" in os.environ and hasattr(os, "sched_setaffinity"):
    # Each worker takes its share of the cores, so that XLA's thread pools do not compete for them.
    worker_index = int(os.environ["PYTEST_XDIST_WORKER"].removeprefix("gw"))
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[worker_index :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)
# Workers keep the memory that the compiler frees, which spares them page faults.
MALLOC_TUNABLES = {"mmap_threshold": 2**25, "trim_threshold": 2**30, "top_pad": 2**26, "tcache_count": 1000}
os.environ.setdefault(
    "GLIBC_TUNABLES", ":".join(f"glibc.malloc.{name}={value}" for name, value in MALLOC_TUNABLES.items())
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    # Workers and notebooks share this persistent cache, which is deleted after the run.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="fnm_jax-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
# Without cached bytecode, each subprocess takes two seconds longer to import the library.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

# Source locations only lengthen lowering and compilation.
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Workers share the cores, and BLAS threads that wait for a busy core are very slow.
threadpoolctl.threadpool_limits(1)
# Tracing allocates millions of objects, which the garbage collector would scan repeatedly.
gc.set_threshold(100_000, 20, 100)
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def free_memory_mappings():
    """Clear all caches, the tests' own included, early enough that `solve` evicts nothing during a test."""
    if measure_map_fraction() > 0.6:
        jax.clear_caches()


@pytest.fixture
def float32():
    """Disable `jax_enable_x64` for one test."""
    jax.config.update("jax_enable_x64", False)
    yield
    jax.config.update("jax_enable_x64", True)
