import gc
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from fnm_jax.runtime import mappings
from fnm_jax.runtime.compiled import evict_kernels, jit_arrays, jit_with_donation, jit_with_full_precision
from tests.helpers import record_compilations

pytestmark = pytest.mark.slow


def count_executables():
    gc.collect()
    return len(jax.extend.backend.get_backend().live_executables())


@pytest.fixture
def set_map_count(tmp_path, monkeypatch):
    """Replace the files of /proc by a limit of 100, and return a function that sets the count in use."""
    monkeypatch.setattr(mappings, "MAP_LIMIT_PATH", tmp_path / "max_map_count")
    monkeypatch.setattr(mappings, "PROCESS_MAPS_PATH", tmp_path / "maps")
    monkeypatch.setattr(mappings, "_last_map_fraction", 0.0)
    monkeypatch.setattr(mappings, "_retained_map_fraction", 0.0)
    mappings.MAP_LIMIT_PATH.write_text("100\n")

    def write_map_count(map_count):
        mappings.PROCESS_MAPS_PATH.write_text("a mapping\n" * map_count)
        monkeypatch.setattr(mappings, "_last_executable_count", -1)

    return write_map_count


@pytest.mark.parametrize(("map_count", "expected_map_fraction"), [(70, 0.7), (80, 0.1)])
def test_kernels_are_evicted_near_the_map_limit(map_count, expected_map_fraction, set_map_count, monkeypatch):
    set_map_count(map_count)
    monkeypatch.setattr(mappings, "evict_kernels", lambda: set_map_count(10))
    mappings.evict_kernels_near_map_limit()
    assert mappings.measure_map_fraction() == expected_map_fraction


def test_an_ineffective_eviction_warns_and_is_not_repeated(set_map_count, monkeypatch):
    evictions = []
    monkeypatch.setattr(mappings, "evict_kernels", lambda: evictions.append(1))
    set_map_count(80)
    with pytest.warns(RuntimeWarning, match="80% of `vm.max_map_count`"):
        mappings.evict_kernels_near_map_limit()
    set_map_count(85)
    mappings.evict_kernels_near_map_limit()
    assert len(evictions) == 1


@pytest.mark.parametrize("decorator", [jit_arrays, jit_with_donation, jit_with_full_precision])
def test_eviction_frees_library_executables_and_retains_those_of_the_user(decorator):
    build_function = lambda: lambda x: jnp.sin(x) + 1
    kernel = decorator(build_function())
    user_functions = [
        jax.jit(build_function()),
        eqx.filter_jit(build_function()),
        jax.jit(lambda x: kernel(x[1:])),
    ]
    x = np.arange(3.0)
    evict_kernels()
    for function in user_functions:
        function(x)
    executable_count = count_executables()
    kernel(x)
    assert count_executables() == executable_count + 1

    evict_kernels()
    assert count_executables() == executable_count
    with record_compilations() as events:
        for function in user_functions:
            function(x)
        assert not events
        np.testing.assert_allclose(kernel(x), np.sin(x) + 1)
        assert len(events) == 1


def test_the_registry_does_not_keep_a_kernel_alive():
    reference = weakref.ref(jit_arrays(lambda x: x + 1))
    gc.collect()
    assert reference() is None


def test_jit_arrays_takes_static_arguments():
    @jit_arrays(static_argnames="repeats")
    def add_tiled(total, x, repeats):
        return total + jnp.tile(x, repeats)

    np.testing.assert_array_equal(add_tiled(np.ones(4), np.arange(2.0), 2), [1, 2, 1, 2])


def test_the_import_loads_no_optional_solver_or_slow_library():
    modules = ["chex", "optax", "matplotlib", "fnm_jax.solvers.batch", "fnm_jax.discretization.galerkin"]
    script = f"import sys, fnm_jax; print(sorted(set({modules}) & set(sys.modules)), 'load' in dir(fnm_jax))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[] True"
