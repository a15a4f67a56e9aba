"""A mesh changes no result. Each layout of devices runs mesh_cases.py in a process of its own.

Compiling is nearly all of the cost, so each layout runs a few cases. JAXSTAB_EXHAUSTIVE=1 runs all on all.
"""

import contextlib
import os
import pathlib
import pickle
import socket
import subprocess
import sys

import jax
import mesh_cases
import numpy as np
import pytest

import jaxstab as js

EXHAUSTIVE = bool(os.environ.get("JAXSTAB_EXHAUSTIVE"))
SECONDS = 900 if EXHAUSTIVE else 300
CASES = {
    "four": ["ridge", "failure", "solve"],
    "grid": ["descent_gradients"],
    "two": ["held_out", "folds"],
    "three": [],
    "auto-grid": [],
    "processes": ["descent"],
}
if EXHAUSTIVE:
    CASES = dict.fromkeys(CASES, tuple(mesh_cases.CASES))

pytestmark = pytest.mark.timeout(2 * SECONDS + 30)


def run(directory, names, *commands):
    """Start all the commands at once, and return each one's results."""
    outputs = [directory / f"{k}.pickle" for k in range(len(commands))]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    package = pathlib.Path(js.__file__).parents[1]
    # Only the compiler's flags carry over: another, such as a device count, would change the layout.
    flags = " ".join(flag for flag in os.environ.get("XLA_FLAGS", "").split() if flag.startswith("--xla_cpu"))
    environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags, "PYTHONPATH": str(package)}
    with contextlib.ExitStack() as stack:
        processes = []
        for output, command in zip(outputs, commands, strict=True):
            arguments = [sys.executable, mesh_cases.__file__, str(output), *command, "--", *names]
            processes.append(stack.enter_context(subprocess.Popen(arguments, env=environment)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert process.wait(SECONDS) == 0
    return [pickle.loads(pathlib.Path(output).read_bytes()) for output in outputs]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    names = dict.fromkeys(name for names in CASES.values() for name in names)
    return run(tmp_path_factory.mktemp("one"), names, ["one"])[0]


def assert_equal(results, expected):
    for name, result in results.items():
        for actual, wanted in zip(jax.tree.leaves(result), jax.tree.leaves(expected[name]), strict=True):
            if np.asarray(wanted).dtype.kind == "f":
                np.testing.assert_allclose(
                    actual, wanted, rtol=1e-9, atol=1e-13, equal_nan=False, err_msg=name
                )
            else:
                np.testing.assert_array_equal(actual, wanted, err_msg=name)


def assert_all_devices_worked(results, count):
    for devices in results.pop("devices_used"):
        np.testing.assert_array_equal(devices, np.arange(count))


@pytest.mark.parametrize("layout", [name for name in mesh_cases.LAYOUTS if CASES.get(name)])
def test_host_devices_agree_with_one(layout, expected, tmp_path):
    (results,) = run(tmp_path, [*CASES[layout], "devices_used"], [layout])
    assert_all_devices_worked(results, np.prod(mesh_cases.LAYOUTS[layout][0]))
    assert_equal(results, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU collectives are tested on Linux")
def test_two_processes_agree_with_one_and_refuse_inputs_that_differ(expected, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    names = ["hosts_differ", *CASES["processes"], "devices_used"]
    hosts = run(tmp_path, names, ["two", port, "0"], ["two", port, "1"])
    refusals, keys = zip(*(results.pop("hosts_differ") for results in hosts), strict=True)
    assert [each for each in refusals[0] + refusals[1] if "different data" not in each] == []
    assert keys[0] == keys[1]
    for results in hosts:
        assert_all_devices_worked(results, 2)
        assert_equal(results, expected)


def test_the_failure_case_fails(expected):
    assert expected["failure"] == (False, [(5, 30)])


def test_another_mesh_than_the_one_set_is_refused():
    first, second = (jax.make_mesh((1,), (name,), devices=jax.devices()[:1]) for name in "ab")
    with jax.set_mesh(first), pytest.raises(ValueError, match="Pass that mesh"):
        jax.eval_shape(
            lambda: js.leave_one_out(mesh_cases.Descent(), mesh_cases.X, mesh_cases.Y, mesh=second)
        )
