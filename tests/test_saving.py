"""Saving and loading. The files in format_1/ must load in every release: never regenerate them.

Their expected values come from the formulas in docs/saving.md. Real solves are saved in test_resuming.py.
"""

import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import fnm_jax as fnm
from fnm_jax.networks.network import Network
from fnm_jax.storage import domains, elements, saving
from tests.helpers import LINE, SQUARE, sample_test_points
from tests.saved_solver_cases import SAVED_CASES

pytestmark = pytest.mark.slow

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
RIDGE = fnm.Ridge(jnp.arctan)
ELEMENT = fnm.Dictionary(lambda theta, x: jnp.sin(theta[0] * x[0]) + theta[1], ([0, 0], [5, 1]))


def load_format_1_file(name):
    return fnm.load(FORMAT_1_DIRECTORY / f"{name}.npz", RIDGE | ELEMENT)


def read_header(path):
    with np.load(path) as arrays:
        return json.loads(arrays["header"].tobytes())


def write_modified_header(path, name="plate", **fields):
    with np.load(FORMAT_1_DIRECTORY / f"{name}.npz") as arrays, path.open("wb") as file:
        text = json.dumps(read_header(FORMAT_1_DIRECTORY / f"{name}.npz") | fields).encode()
        np.savez(file, **{**arrays, "header": np.frombuffer(text, np.uint8)})


def build_cosine_solution(problem_or_domain, parameters, coefficients, error_estimate=0.1):
    domain = getattr(problem_or_domain, "domain", problem_or_domain)
    family = fnm.Fourier().build_elements(domain, 0, bounded=False)
    network = Network(family, np.array(parameters), np.array(coefficients))
    return fnm.Solution(problem_or_domain, network, error_estimate)


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_files_load_and_round_trip_bit_for_bit(name, tmp_path):
    u = load_format_1_file(name)
    expected = EXPECTED[name]
    x = np.array(expected["points"], float)
    np.testing.assert_allclose(u(x), expected["values"], rtol=1e-12)
    assert (u.problem, u.result.name, u.error_estimate) == (None, expected["result"], 0.01)
    assert u.history.neurons.tolist() == [1, expected["neurons"]]
    assert (u.history.energy.tolist(), u.history.at(1).error_estimate) == ([-1, -1.25], 0.5)
    assert u.domain.volume == pytest.approx(expected["volume"], rel=1e-6)
    if expected["part"]:
        part, measure = expected["part"]
        charts = u.domain.boundary_charts()
        assert sum(charts[i].measure for i in u.domain.parts()[part]) == pytest.approx(measure, rel=1e-6)

    u.save(tmp_path / "again")
    reloaded = fnm.load(tmp_path / "again", ELEMENT | fnm.Tanh() | RIDGE)
    for get_array in (lambda v: v(x)), (lambda v: v.parameters), (lambda v: v.coefficients):
        np.testing.assert_array_equal(get_array(reloaded), get_array(u))
    assert (repr(reloaded), str(reloaded.history), repr(reloaded.domain)) == (
        repr(u),
        str(u.history),
        repr(u.domain),
    )


def test_the_format_1_files_cover_every_tag():
    headers = [read_header(FORMAT_1_DIRECTORY / f"{name}.npz") for name in EXPECTED]
    tags = {record["type"] for header in headers for record in header["domains"] + header["elements"]}
    domain_tags = {"interval", "box", "ball", "polygon", "outline", "mesh", "mesh part", "samples"}
    family_tags = {
        *elements.ACTIVATIONS_BY_TAG,
        *elements.POWER_ACTIVATIONS_BY_TAG,
        *elements.SCALED_FAMILIES_BY_TAG,
        *elements.CUSTOM_CLASS_NAMES_BY_TAG,
    }
    later_tags = {"helmholtz source", "corner power"}
    assert tags == domain_tags | family_tags - later_tags | set(domains.OPERATORS_BY_TAG)
    assert {saving.RESULTS_BY_TAG[header["result"]] for header in headers} == set(fnm.Result)


def test_a_new_process_loads_identical_values():
    script = (
        "import sys, jax, fnm_jax; jax.config.update('jax_enable_x64', True);"
        "print(fnm_jax.load(sys.argv[1]).derivative([1.0, 1.0], 2).tolist())"
    )
    command = [sys.executable, "-c", script, FORMAT_1_DIRECTORY / "plate.npz"]
    process = subprocess.run(command, cwd=FORMAT_1_DIRECTORY.parents[1], capture_output=True, check=True)
    assert json.loads(process.stdout) == load_format_1_file("plate").derivative([1.0, 1.0], 2).tolist()


CUBE = fnm.Box([0, 0, 0], [1, 1, 1], "cube")
VERTICES = [[0, 0, 0], [2, 0, 0], [0, 2, 0], [0, 0, 2], [2, 2, 2]]
TETRAHEDRA = fnm.Mesh(VERTICES, [[0, 1, 2, 3], [1, 2, 3, 4]], boundaries={"array": [[0, 1, 2]]})
DOMAIN_FACTORIES = {
    "ball": lambda: fnm.Ball([0.1, 0.7], 0.3, 'a "name" \u00e9\n'),
    "tetrahedra": lambda: TETRAHEDRA,
    "blocks": lambda: CUBE - fnm.Box([0.5, 0.5, -1e6], [1e6, 1e6, 1e6], "notch"),
    "masked": lambda: TETRAHEDRA & CUBE,
    "intervals": lambda: fnm.Interval(0, 1) | fnm.Interval(2, 3, "far"),
}


@pytest.mark.parametrize("name", DOMAIN_FACTORIES)
def test_domains_round_trip_with_their_part_names(name):
    domain = DOMAIN_FACTORIES[name]()
    table = domains.DomainTable()
    index = table.add(domain)
    decoded = domains.decode_domains(table.records)[index]
    x = sample_test_points(fnm.Box(domain.lower, domain.upper))
    assert (type(decoded), decoded.parts(), decoded.volume) == (type(domain), domain.parts(), domain.volume)
    np.testing.assert_array_equal([decoded.lower, decoded.upper], [domain.lower, domain.upper])
    np.testing.assert_array_equal(decoded.inside(x), domain.inside(x))


def test_meshes_keep_their_regions_and_samples_their_weights():
    assert load_format_1_file("mesh").domain.region("top").volume == pytest.approx(0.5)
    samples = load_format_1_file("samples").domain
    assert (samples.weights.tolist(), samples.groups.tolist()) == ([1 / 8, 1 / 4, 3 / 8, 1 / 4], [0, 1, 0, 2])


def test_a_loaded_solution_integrates_and_rejects_methods_that_need_the_problem(tmp_path):
    build_plate = lambda rigidity: fnm.Plate(SQUARE, rigidity=rigidity, poisson=0.25, boundary=fnm.Clamped())
    # This is cos(x₀ − ½).
    build_wave = lambda rigidity: build_cosine_solution(build_plate(rigidity), [[0.5**0.5, 0, 0]], [1.0])
    build_wave(2).save(tmp_path / "u.npz")
    u = fnm.load(tmp_path / "u.npz")
    assert u.integrate(lambda x, u: u, where="x0+") == pytest.approx(np.cos(0.5))
    assert u.error(0, "H1") == pytest.approx(1)
    np.testing.assert_allclose(u.moments([0.5, 0.1]), [[2, 0], [0, 0.5]], atol=1e-14)
    build_wave(lambda x: 1 + x[0]).save(tmp_path / "u.npz")
    u = fnm.load(tmp_path / "u.npz")
    for evaluate in u.flux, lambda: u.error(0, "energy"), lambda: u.moments([0.5, 0.1]):
        with pytest.raises(ValueError, match="needs the problem's functions"):
            evaluate()
    with pytest.raises(TypeError, match="Only a Plate"):
        load_format_1_file("mesh").moments([0.5, 0.1])


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        (None, "user-defined Ridge.*`dictionary`.*none was given"),
        (RIDGE, "user-defined Dictionary.*`dictionary`"),
        (fnm.Ridge(lambda z: jnp.arctan(z) * (1 + 1e-6)) | ELEMENT, "user-defined Ridge.*does not reproduce"),
    ],
)
def test_a_missing_or_different_dictionary_is_rejected(dictionary, message):
    with pytest.raises(ValueError, match=f"own.npz.*{message}"):
        fnm.load(FORMAT_1_DIRECTORY / "own.npz", dictionary)


def write_npz(path, **arrays):
    with path.open("wb") as file:
        np.savez(file, **arrays)


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("a pickle ran",)


PLATE_FILE_BYTES = (FORMAT_1_DIRECTORY / "plate.npz").read_bytes()
INVALID_FILE_CASES = {
    "empty": (lambda path: path.touch(), "not a saved solution"),
    "text": (lambda path: path.write_text("x,y\n1,2\n"), "not a saved solution"),
    "other arrays": (lambda path: write_npz(path, x=np.ones(3)), "not a saved solution"),
    "pickle": (lambda path: write_npz(path, header=np.array(FailOnUnpickle())), "not a saved solution"),
    "truncated": (lambda path: path.write_bytes(PLATE_FILE_BYTES[:-30]), "truncated"),
    "newer": (lambda path: write_modified_header(path, version=4), "version 4.*newer"),
    "unknown tag": (
        lambda path: write_modified_header(path, elements=[{"type": "os.system"}]),
        "unknown type 'os.system'",
    ),
    "missing field": (lambda path: write_modified_header(path, iterates=[{}, {}]), "damaged.*'elements'"),
    "wrong row": (lambda path: write_modified_header(path, iterate=-1), "damaged.*row -1"),
    "wrong shape": (lambda path: write_modified_header(path, energies=[1]), "damaged.*shape"),
}


@pytest.mark.parametrize("case", INVALID_FILE_CASES)
def test_invalid_files_are_rejected_with_path_and_cause(case, tmp_path):
    write_file, cause = INVALID_FILE_CASES[case]
    path = tmp_path / "bad.npz"
    write_file(path)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}"):
        fnm.load(path)


def test_a_corrupted_byte_is_rejected_or_has_no_effect(tmp_path):
    u = load_format_1_file("plate")
    path = tmp_path / "u.npz"
    error_messages = []
    for index in range(0, len(PLATE_FILE_BYTES), 11):
        path.write_bytes(
            PLATE_FILE_BYTES[:index] + bytes([PLATE_FILE_BYTES[index] ^ 0x11]) + PLATE_FILE_BYTES[index + 1 :]
        )
        try:
            loaded = fnm.load(path)
        except ValueError as error:
            error_messages.append(str(error))
        else:
            assert (loaded([1.0, 1.0]), str(loaded.history)) == (u([1.0, 1.0]), str(u.history))
    assert len(error_messages) > len(PLATE_FILE_BYTES) / 22
    assert all("u.npz" in message for message in error_messages)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_save_keeps_the_existing_file_and_leaves_no_temporary_file(failure, tmp_path, monkeypatch):
    def write_partially(file, **arrays):
        file.write(PLATE_FILE_BYTES[:100])
        raise failure

    path = tmp_path / "u.npz"
    path.write_bytes(PLATE_FILE_BYTES)
    monkeypatch.setattr(np, "savez_compressed", write_partially)
    with pytest.raises(type(failure)):
        load_format_1_file("mesh").save(path)
    assert ([*tmp_path.iterdir()], path.read_bytes()) == ([path], PLATE_FILE_BYTES)


def test_save_preserves_links_and_permissions_and_rejects_invalid_arguments(tmp_path):
    u = load_format_1_file("mesh")
    path = tmp_path / "run.1"
    link = tmp_path / "latest"
    path.touch(0o640)
    link.symlink_to(path)
    u.save(str(link))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, fnm.load(str(path)).neurons) == (True, 0o640, 2)
    with pytest.raises(ValueError, match="`path` must name a file"):
        u.save(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing/u.npz"):
        u.save(tmp_path / "missing" / "u.npz")
    with pytest.raises(TypeError, match="`path`"):
        u.save(3)
    with pytest.raises(TypeError, match="`dictionary`"):
        fnm.load(path, jnp.arctan)
    assert sorted(tmp_path.iterdir()) == [link, path]


def test_float32_rejects_only_solutions_with_excessive_rounding_error(tmp_path, request):
    well_conditioned = build_cosine_solution(LINE, [[1.0, 0], [2.0, 0]], [1.0, -1.0], 1e-3)
    cancelling = dataclasses.replace(well_conditioned.network, parameters=np.array([[1, 0], [1 + 1e-7, 0]]))
    cancelling = dataclasses.replace(cancelling, coefficients=np.array([1e7, -1e7]))
    well_conditioned.save(tmp_path / "well_conditioned")
    fnm.Solution(LINE, cancelling, 1e-3).save(tmp_path / "cancelling")
    request.getfixturevalue("float32")
    assert fnm.load(tmp_path / "well_conditioned")(1.0) == pytest.approx(np.cos(1) - np.cos(2), rel=1e-6)
    with pytest.raises(ValueError, match="cancelling.*jax_enable_x64"):
        fnm.load(tmp_path / "cancelling")


@pytest.mark.parametrize("name", SAVED_CASES)
def test_a_format_1_file_of_each_solver_loads_and_resumes(name):
    directory = Path(__file__).parent / "format_1_solvers"
    expected = json.loads((directory / "expected.json").read_text("utf-8"))[name]
    problem, exact, _, resume_options = SAVED_CASES[name]
    loaded = fnm.load(directory / f"{name}.npz")
    assert loaded.neurons == expected["neurons"]
    np.testing.assert_allclose(loaded(expected["points"]), expected["values"], rtol=0, atol=1e-7)
    resumed = fnm.solve(problem, start=loaded, **resume_options)
    assert resumed.error(exact) < max(0.8 * loaded.error(exact), 1e-12)
