"""A default solve keeps its matrices on the device, and reads back only vectors."""

import functools

import jax.numpy as jnp
import numpy as np

import fnm_jax as fnm


def test_a_warm_solve_reads_back_no_array_of_points_times_neurons(monkeypatch):
    target = lambda x: 1 / (1 + 4 * x[0] ** 2 + 9 * (x[1] - x[0]) ** 4)
    solve = functools.partial(fnm.solve, fnm.Fit(fnm.Ball([0.5, 0.5], 0.6), target), rtol=1e-7)
    solve()
    sizes = []
    array_type = type(jnp.zeros(1))

    def record_reads(read):
        def read_and_record(array, *arguments, **options):
            if isinstance(array, array_type) and not any(array is earlier for earlier in arrays):
                arrays.append(array)
                sizes.append(array.size)
            return read(array, *arguments, **options)

        return read_and_record

    arrays = []
    # NumPy reads a CPU array through the buffer protocol, which bypasses the array's own methods.
    for name in "asarray", "array":
        monkeypatch.setattr(np, name, record_reads(getattr(np, name)))
    monkeypatch.setattr(array_type, "_value", property(record_reads(array_type._value.fget)))
    u = solve()
    monkeypatch.undo()

    assert u.neurons >= 256
    assert len(sizes) <= 30 * u.stats["steps"]
    assert 0 < max(sizes) <= 4 * u.stats["points"]
    assert sum(sizes) <= u.stats["points"] * u.neurons / 10
