"""The Pallas kernel against the XLA path: compiled on a GPU, and in the interpreter elsewhere."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstab as js
from jaxstab._engine.pallas.job import HAS_TRITON, Squares, _spans, reduce_tile
from jaxstab._engine.pallas.kernel import product_error, split

SQUARED = js.losses.Squared()
_random = np.random.default_rng(0)
# Neither side is a multiple of the kernel's blocks, and tile=128 gives three tiles of 2×2 blocks.
X = _random.normal(size=(201, 30)).astype(np.float32)
Y = X[:, 0] + _random.normal(size=201).astype(np.float32)


def both(learner, X=X, y=Y, loss=SQUARED, tile=128, **options):
    return [
        js.stability(learner, X, y, loss=loss, pairs="all", tile=tile, backend=backend, **options)
        for backend in ("pallas", "xla")
    ]


def assert_agree(fused, plain, tolerance=2e-5):
    assert fused.ok and plain.ok and fused.betas.dtype == plain.betas.dtype
    assert np.all(plain.betas > 0)
    np.testing.assert_allclose(fused.betas, plain.betas, rtol=tolerance)
    np.testing.assert_allclose(fused.cross, plain.cross, atol=tolerance * plain.beta(2) ** 2)
    np.testing.assert_allclose(fused.influence, plain.influence, atol=tolerance * plain.beta(2))


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_ridge_agrees_where_high_powers_would_leave_float32(scale):
    assert_agree(*both(js.Ridge(), y=Y * np.float32(scale)))


def test_a_late_outlier_rescales_what_was_summed_before_it():
    assert_agree(*both(js.Ridge(), y=np.r_[Y[:-1], np.float32(1e4)]))


def changes_by_real_refits(X, y, alpha):
    """D in float64, from the normal equations of the rows that each refit keeps."""
    A, y, n = np.c_[X / np.std(X, axis=0, dtype=np.float64), np.ones(len(X))], np.float64(y), len(X)
    penalty = np.diag(np.r_[alpha / np.var(X, axis=0, dtype=np.float64), 0])
    gram, moment, errors = A.T @ A + penalty, A.T @ y, np.empty((n, n))
    for i in range(n):
        others = A * (np.arange(n) != i)[:, None]
        grams = gram - np.outer(A[i], A[i]) - others[:, :, None] * others[:, None]
        moments = moment - A[i] * y[i] - others * y[:, None]
        errors[i] = np.sum(A * np.linalg.solve(grams, moments[..., None])[..., 0], axis=1) - y
    return errors**2 - np.diag(errors) ** 2


def with_twins(spread):
    """Rows 5 and 190 alone carry the last column, but for this spread."""
    return np.c_[X[:, 1:], np.where(np.isin(np.arange(len(X)), (5, 190)), 1, X[:, 0] * np.float32(spread))]


@pytest.mark.parametrize(
    ("X", "y", "alpha", "tolerance"),
    [
        (X * np.float32(np.where(np.isin(np.arange(len(X)), (3, 150)), 30, 1))[:, None], Y, 1.0, 5e-4),
        (with_twins(0.005), Y, 0.0, 5e-4),
        (X * np.logspace(-6, 6, 30, dtype=np.float32), Y * np.float32(1e-6), 1.0, 1e-5),
        (X, np.r_[Y[:-1], np.float32(100)] * np.float32(1e6), 1e12, 1e-5),
    ],
    ids=["high leverage", "nearly undetermined", "badly scaled", "an outlier under a large penalty"],
)
def test_hard_data_agrees_with_real_refits(X, y, alpha, tolerance):
    fused, D = both(js.Ridge(alpha), X, y)[0], changes_by_real_refits(X, y, alpha)
    n, largest = len(X), np.max(np.abs(D))
    betas = [largest * (np.sum(np.abs(D / largest) ** q) / (n * n - n)) ** (1 / q) for q in fused.orders]
    assert fused.ok and fused.betas.dtype == np.float32
    np.testing.assert_allclose(fused.betas, betas, rtol=tolerance)
    np.testing.assert_allclose(fused.cross, np.sum(D * D.T) / (n * n - n), atol=tolerance * betas[1] ** 2)
    np.testing.assert_allclose(fused.influence, D.sum(axis=1) / (n - 1), atol=tolerance * betas[1])


def truncating_product(left, right):
    """A model of tensor cores: 16 terms a step, cut to 26 bits below the largest, and the sum cut to 24."""

    def cut(values, top, bits):
        quantum = np.ldexp(1.0, np.frexp(top)[1] - bits)
        return np.trunc(values / quantum) * quantum

    total = np.zeros((len(left), len(right), 1))
    for k in range(0, left.shape[1], 16):
        terms = np.concatenate([np.float64(left[:, None, k : k + 16]) * right[:, k : k + 16], total], axis=2)
        total = cut(terms, np.abs(terms).max(axis=2, keepdims=True), 26).sum(axis=2, keepdims=True)
        total = cut(total, total, 24)
    return total[..., 0]


@pytest.mark.parametrize("columns", [2, 33, 256])
def test_each_entry_of_the_split_product_is_within_its_stated_error(columns):
    random = np.random.default_rng(columns)
    plain, parallel, uneven = random.normal(size=(3, 12, columns))
    shapes = np.r_[plain, 1 + parallel / 100, uneven * np.logspace(-6, 0, columns), np.zeros((1, columns))]
    # From rows whose squares underflow, past the leverage of one row in 10⁸, to a leverage of nearly 1.
    rows = np.float32(np.concatenate([shapes * length for length in (1e-25, 1e-4, 1e2)]))
    halves, rows = jax.device_get(jax.jit(split)(rows, rows[::-1], 1.0)), np.float64(rows)
    c = truncating_product(halves.left, halves.right) * halves.left_scale[:, None] * halves.right_scale
    lengths = np.linalg.norm(rows, axis=1)
    allowed = product_error(halves.left.shape[1]) * np.outer(lengths, lengths[::-1])
    assert np.all(np.abs(c - rows @ rows[::-1].T) <= allowed)
    np.testing.assert_allclose(np.outer(np.float64(halves.noise), halves.right_scale), 2 * allowed, rtol=1e-5)


def test_a_pair_that_the_split_product_cannot_resolve_is_flagged():
    fused, plain = both(js.Ridge(0.0), with_twins(0.0025), dtype=np.float32)
    assert plain.ok and [(f.name, f.rows) for f in fused.findings] == [("undetermined", (5, 190))]


def test_a_failed_pair_is_flagged_by_its_rows():
    fused, plain = both(js.Ridge(0.0), with_twins(0), dtype=np.float32)
    assert not fused.ok and np.isnan(fused.beta(2))
    assert [(f.name, f.rows) for f in fused.findings] == [("undetermined", (5, 190))]
    assert fused.findings == plain.findings


def test_no_change_gives_zeros():
    fused, _ = both(js.Ridge(), y=np.zeros_like(Y))
    assert fused.ok and not np.any(fused.betas)


def test_kernel_ridge_agrees_in_float64_with_outputs_and_a_fractional_order():
    learner, rows = js.KernelRidge(0.5, js.kernels.RBF(4.0), intercept=True), X.astype(np.float64)
    results = both(learner, rows[:, 2:], rows[:, :2], js.losses.Huber(delta=0.7), orders=(2.5, math.inf))
    assert_agree(*results, tolerance=1e-11)


def test_ridge_agrees_in_float64():
    assert_agree(*both(js.Ridge(), np.float64(X[:70]), np.float64(Y[:70]), orders=2), tolerance=1e-11)


def test_dual_ridge_classifier_agrees_within_one_block():
    assert_agree(*both(js.RidgeClassifier(), X[:23], Y[:23] > 0, js.losses.ZeroOne(), tile=None, orders=2))


def test_several_spans_agree_under_vmap_with_a_clipped_loss():
    rows = np.random.default_rng(1).normal(size=(1100, 3)).astype(np.float32)

    def measure(alpha):
        return both(js.Ridge(alpha), rows[:, 1:], rows[:, 0], js.losses.Absolute(clip=1), None, orders=2)

    batch = jax.device_get(jax.jit(jax.vmap(measure))(np.float32([1, 300])))
    for k in range(2):
        assert_agree(*jax.tree.map(lambda leaf, k=k: leaf[k], batch))


@pytest.mark.skipif(HAS_TRITON, reason="Mosaic launches the kernel only where JAX has no Triton back end")
@pytest.mark.parametrize(
    ("learner", "dtype", "tolerance"),
    [(js.Ridge(), np.float32, 2e-5), (js.Ridge(), np.float64, 1e-11), (js.KernelRidge(), np.float32, 2e-5)],
    ids=["split", "factored", "stored"],
)
def test_mosaic_agrees_with_no_race_and_no_stray_read(monkeypatch, request, learner, dtype, tolerance):
    from jax.experimental.pallas import mosaic_gpu

    launches = []

    def as_on_a_gpu(*args, interpret, **options):
        launches.append(options)
        return reduce_tile(*args, interpret=False, **options)

    monkeypatch.setattr("jaxstab._engine.pallas.job.reduce_tile", as_on_a_gpu)
    # Some programs then walk over two blocks, some over one, and some over none.
    monkeypatch.setattr("jaxstab._engine.pallas.job._BLOCKS_IN_SPAN", 2)
    # The interpreter's callbacks run in other threads, which see only the global setting.
    request.addfinalizer(functools.partial(jax.config.update, "jax_enable_x64", jax.config.jax_enable_x64))
    jax.config.update("jax_enable_x64", dtype == np.float64)
    # This interpreter also fills unwritten memory with NaN. The order is one that no other trace has used.
    with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True)):
        assert_agree(*both(learner, dtype(X[:, :3]), dtype(Y), tile=None, orders=3.5), tolerance)
    assert launches


def test_gradients_are_those_of_the_xla_path():
    def objectives(alpha):
        results = both(js.Ridge(alpha), X[:20, :2], Y[:20], tile=None, orders=2)
        return jnp.stack([s.beta(2) + s.cross + s.v_del for s in results])

    fused, plain = jax.jit(jax.jacrev(objectives))(1.0)
    assert plain != 0
    np.testing.assert_allclose(fused, plain, rtol=1e-5)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"pairs": 100}, 'Pass pairs="all"'),
        ({"groups": np.arange(len(X)) % 67}, "not groups"),
        ({"learner": js.KNNRegressor()}, "KNNRegressor lacks"),
        ({"loss": lambda prediction, y: (prediction - y) ** 4}, "its losses are"),
        ({"loss": js.losses.Squared(range=100)}, "stated range"),
        ({"loss": js.losses.Squared(clip=1), "y": X[:, :2]}, "one output with a clipped loss"),
    ],
)
def test_what_the_kernel_cannot_serve_is_refused(change, reason):
    request = {"learner": js.Ridge(), "X": X, "y": Y, "loss": SQUARED} | change
    with pytest.raises(ValueError, match=reason):
        jax.eval_shape(lambda: js.assess(**request, backend="pallas").upper)


@pytest.mark.parametrize("n", [3, 64, 65, 1025, 16385, 10**6, 10**8])
def test_tiles_cover_the_rows_with_little_padding(n):
    tiling = Squares(math.comb(n, 2), 16384, n)
    side = tiling.side
    assert side % (64 * _spans(side // 64)) == 0 and side <= 16384
    strips = math.ceil(n / side)
    assert strips * side <= 1.07 * n + 128
    assert tiling.tiles == math.comb(strips + 1, 2) < 2**31
