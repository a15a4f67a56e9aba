"""Runs named cases in a process of its own, since the number of devices is fixed when JAX starts.

python tests/engine/mesh_cases.py OUTPUT LAYOUT [PORT PROCESS] -- CASE...
"""

import contextlib
import functools
import math
import pickle
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import jaxstab as js
from jaxstab._engine.job import key_for_all_hosts

LOSS = js.losses.Squared()
_random = np.random.default_rng(0)
WIDE = _random.normal(size=(37, 30))
X = WIDE[:, :3]
Y = X[:, 0] + _random.normal(size=37)

# The shape of each mesh, its kind of axes, and whether calls run inside jax.set_mesh.
LAYOUTS = {
    "one": ((), None, False),
    "two": ((2,), AxisType.Auto, False),
    "three": ((3,), AxisType.Explicit, False),
    "four": ((4,), AxisType.Explicit, False),
    "grid": ((2, 2), AxisType.Explicit, True),
    "auto-grid": ((2, 2), AxisType.Auto, True),
}


class Descent(js.Learner):
    """Under shard_map's default checks, its gradient would be summed across devices."""

    rate: float = 0.1

    def fit(self, X, y):
        slope = jax.grad(lambda w: jnp.mean((X @ w - y) ** 2))
        return jax.lax.fori_loop(0, 3, lambda _, w: w - self.rate * slope(w), jnp.zeros(X.shape[1]))

    def predict(self, model, x):
        return x @ model


class Solve(js.Learner):
    """Large batches of its 30×30 solves deadlock XLA:CPU."""

    alpha: float = 1.0

    def fit(self, X, y):
        return jnp.linalg.solve(X.T @ X + self.alpha * jnp.eye(X.shape[1]), X.T @ y)

    def predict(self, model, x):
        return x @ model


class WhichDevice(js.Learner):
    def fit(self, X, y):
        return None

    def predict(self, model, x):
        axes = jax.sharding.get_abstract_mesh().manual_axes
        return jax.lax.axis_index(axes) if axes else jnp.int32(-1)


CASES = []


def case(function):
    CASES.append(function.__name__)
    return function


def moments(s):
    return s.ok, s.losses, s.betas, s.cross, s.cross_error, s.influence, s.v_del


def measure(learner, mesh, X=X, y=Y, **options):
    return js.stability(learner, X, y, loss=LOSS, mesh=mesh, orders=(4, math.inf), **options)


def draw(key, n):
    rows = jax.random.normal(key, (n, 3))
    return rows[:, :2], rows[:, 0] + rows[:, 2]


@case
def ridge(mesh):
    # 15 tiles, which neither two nor four devices divide.
    return moments(measure(js.Ridge(), mesh, tile=8))


@case
def sampled(mesh):
    return moments(measure(js.Ridge(), mesh, pairs=201))


@case
def failure(mesh):
    """Rows 5 and 30 alone share a column, so only that pair is undetermined."""
    s = measure(js.Ridge(0.0), mesh, np.c_[X[:, :2], np.isin(np.arange(37), (5, 30))], tile=8)
    return s.ok, [finding.rows for finding in s.findings]


@case
def descent(mesh):
    return moments(measure(Descent(), mesh))


@case
def folds(mesh):
    report = js.evaluate(Descent(), X, Y, metrics=[LOSS, "concordance"], folds=10, mesh=mesh)
    return [(each.ok, each.lower, each.upper) for each in report.intervals]


@case
def solve(mesh):
    return moments(measure(Solve(), mesh, WIDE))


@case
def pallas(mesh):
    rows = np.random.default_rng(1).normal(size=(150, 4))
    return moments(measure(js.Ridge(), mesh, rows[:, 1:], rows[:, 0], backend="pallas"))


def _slope(learner, mesh, X=X, **options):
    def objective(parameter):
        s = measure(learner(parameter), mesh, X, **options)
        return s.v_del + s.cross + jnp.sum(s.betas)

    return jax.value_and_grad(objective)


@case
def ridge_gradient(mesh):
    return jax.jit(_slope(js.Ridge, mesh))(1.0)


@case
def sampled_gradient(mesh):
    return _slope(js.Ridge, mesh, pairs=201)(1.0)


@case
def descent_gradients(mesh):
    return jax.jit(jax.vmap(_slope(Descent, mesh)))(np.array([0.05, 0.1]))


@case
def solve_gradient(mesh):
    return jax.jit(_slope(Solve, mesh, WIDE))(1.0)


@case
def assess(mesh):
    result = js.assess(js.Ridge(), X, Y, loss=LOSS, mesh=mesh)
    return result.lower, result.upper


@case
def compare(mesh):
    result = js.compare(js.Ridge(), Descent(), X, Y, loss=LOSS, mesh=mesh)
    return result.lower, result.upper


@case
def select(mesh):
    result = js.select(Descent(), X, Y, loss=LOSS, grid={"rate": [0.05, 0.1, 0.2]}, mesh=mesh)
    return result.index, result.lower, result.upper


@case
def tune(mesh):
    result = js.tune(Descent(), X, Y, loss=LOSS, steps=6, mesh=mesh)
    return result.learner.rate, result.upper


@case
def diagnose(mesh):
    return repr(js.diagnose(js.Ridge(), X, Y, loss=LOSS, mesh=mesh))


@case
def held_out(mesh):
    return js.leave_one_out(Descent(), X, Y, mesh=mesh), js.leave_two_out(Descent(), X, Y, mesh=mesh)


@case
def groups(mesh):
    return moments(measure(js.Ridge(), mesh, groups=np.arange(37) % 9))


@case
def simulate(mesh):
    sim = js.simulate(Descent(), draw, n=10, loss=LOSS, repeats=13, fresh=64, deleted=0, key=0, mesh=mesh)
    return sim.beta(2), sim.cv.failure(0.01)


@case
def simulate_deleted(mesh):
    sim = js.simulate(js.Ridge(), draw, n=10, loss=LOSS, repeats=13, fresh=64, deleted=5, key=0, mesh=mesh)
    return jax.tree.leaves(sim)


def hosts_differ(mesh):
    """Each call's refusal when the hosts' inputs differ, and the fresh key on which they then agree."""
    host, refusals = jax.process_index(), []
    own = np.where(np.arange(37) == 5, host, Y)
    calls = (
        lambda: js.assess(Descent(), X, own, loss=LOSS, mesh=mesh),
        lambda: js.select(Descent(), X, own, loss=LOSS, grid={"rate": [0.1, 0.2]}, mesh=mesh),
        lambda: js.tune(js.Ridge(), X, own, loss=LOSS, objective="estimate", mesh=mesh),
        lambda: js.leave_one_out(Descent(0.1 + host), X, Y, mesh=mesh),
        lambda: js.predict_interval(Descent(), X, Y, X[:2] + host, mesh=mesh),
        lambda: js.value_rows(Descent(), X, Y, X, own, loss=LOSS, mesh=mesh),
        lambda: js.training_path(js.MLP(2, steps=2), X, own, loss=LOSS, mesh=mesh),
        lambda: js.simulate(Descent(), (X, own), n=10, loss=LOSS, key=0, mesh=mesh),
        lambda: js.simulate(Descent(), draw, n=10, loss=LOSS, key=host, mesh=mesh),
        lambda: js.leave_one_out(Descent(), X, Y, tile=5 + host, mesh=mesh),
    )
    for call in calls:
        try:
            call()
            refusals.append("none")
        except ValueError as error:
            refusals.append(str(error))
    return refusals, key_for_all_hosts(mesh, None)


def devices_used(mesh):
    table = js.leave_two_out(WhichDevice(), X[:8], Y[:8], mesh=mesh)
    return np.unique(table.diagonal()), np.unique(table[np.triu_indices(8, 1)])


def join(port, process):
    """Two processes, with every socket on the loopback interface."""
    # JAX has no public way to choose the address that CPU collectives listen on.
    from jaxlib import _jax

    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        f"127.0.0.1:{port}",
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=f"127.0.0.1:{port}",
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        shutdown_timeout_seconds=30,
    )


def main(arguments):
    split = arguments.index("--")
    (output, layout, *cluster), names = arguments[:split], arguments[split + 1 :]
    shape, axis_type, is_set = LAYOUTS[layout]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", math.prod(shape) // (2 if cluster else 1))
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    if cluster:
        join(*cluster)
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (axis_type,) * len(shape)) if shape else None
    results = {}
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        for name in names:
            results[name] = jax.device_get(globals()[name](mesh))
            print(f"{name} done at {time.process_time():.1f} s", flush=True)
    with open(output, "wb") as file:
        pickle.dump(results, file)


if __name__ == "__main__":
    main(sys.argv[1:])
