"""Kernel ridge against NumPy, the Gaussian process against kernel ridge, and the SVM against scikit-learn."""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack
from sklearn.datasets import load_breast_cancer
from sklearn.svm import SVC

import jaxstab as js
from benchmarks.harness import Row, disagreement, sampled_pairs, standardized, timed, timed_in_turn


def _cholesky_inverse(K: np.ndarray) -> np.ndarray:
    factor, _ = lapack.dpotrf(K.T, lower=True, overwrite_a=True)
    lower, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
    inverse = lower + lower.T
    np.fill_diagonal(inverse, lower.diagonal())
    return inverse


# NumPy has no inverse for positive definite matrices; SciPy's LAPACK has, and makes the stronger peer.
_INVERSES = {"dense NumPy closed form": np.linalg.inv, "the same with LAPACK's potri": _cholesky_inverse}


def _numpy_kernel_ridge(
    X: np.ndarray, y: np.ndarray, lengthscale: float, invert: Callable
) -> list[np.ndarray]:
    """At alpha = 1: the losses, the norms of orders 1 to 16 and ∞, `cross` and `influence`, in place."""
    n, scaled = len(X), X / lengthscale
    half_norms = np.sum(scaled**2, axis=1) / 2
    K = scaled @ scaled.T
    K -= half_norms
    K -= half_norms[:, None]
    np.exp(K, out=K)
    K.flat[:: n + 1] += 1
    c = invert(K)
    m = c.diagonal().copy()
    np.fill_diagonal(c, 0)
    t = (c @ y + m * y) / np.sqrt(m)
    c /= -np.sqrt(m)
    c /= np.sqrt(m)[:, None]

    moved = c * t
    moved += t[:, None]
    moved *= c
    c *= c
    moved /= np.subtract(1, c, out=c)
    D = np.add(moved, 2 * t, out=c)
    D *= moved
    D /= m

    pairs, power = n * (n - 1), np.abs(D, out=moved).ravel()
    largest, norms = power.max(), [power.sum() / pairs]
    for q in (2, 4, 8, 16):
        norms.append((power @ power / pairs) ** (1 / q))
        if q < 16:
            power *= power
    return [t**2 / m, np.array([*norms, largest]), np.einsum("ij,ji", D, D) / pairs, D.sum(axis=1) / (n - 1)]


def _sample(quick: bool) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600 if quick else 2000, 20))
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=len(X))


def kernel_ridge(quick: bool) -> list[Row]:
    X, y = _sample(quick)
    n, d = X.shape
    learner = js.KernelRidge(1.0, js.kernels.RBF(math.sqrt(d)))
    ours, *peers = timed_in_turn(
        lambda: js.stability(learner, X, y, loss=js.losses.Squared(), pairs="all"),
        *(functools.partial(_numpy_kernel_ridge, X, y, math.sqrt(d), f) for f in _INVERSES.values()),
        rounds=3,
        repeats=3,
    )
    s, rows = ours.result, []
    s.check()
    work, target = f"kernel ridge, RBF, {n:,}×{d}, all pairs", 2
    for name, peer in zip(_INVERSES, peers, strict=True):
        worst = max(map(disagreement, (s.losses, s.betas, s.cross, s.influence), peer.result))
        assert worst < 1e-9, worst
        rows.append(Row(work, "float64", ours.compile, ours.run, name, peer.run, target, worst))
        target = None  # it is set against NumPy, the first peer
    return rows


def gaussian_process(quick: bool) -> list[Row]:
    X, y = _sample(quick)
    n, d = X.shape
    kernel = js.kernels.RBF(math.sqrt(d))
    ours, peer = timed_in_turn(
        lambda: js.stability(
            js.GaussianProcess(kernel, 1.0), X, y, loss=js.losses.GaussianNLL(), pairs="all"
        ),
        lambda: js.stability(js.KernelRidge(1.0, kernel), X, y, loss=js.losses.Squared(), pairs="all"),
        rounds=3,
        repeats=3,
    )
    ours.result.check()
    G = np.linalg.inv(kernel.matrix(X) + np.eye(n))
    losses = (np.log(2 * np.pi / G.diagonal()) + (G @ y) ** 2 / G.diagonal()) / 2
    worst = disagreement(ours.result.losses, losses)
    assert worst < 1e-9, worst
    work = f"Gaussian process, RBF, {n:,}×{d}, all pairs"
    return [Row(work, "float64", ours.compile, ours.run, "our kernel ridge", peer.run, 0.5, worst)]


def svm(quick: bool) -> list[Row]:
    X, y = load_breast_cancer(return_X_y=True)
    X, y = (standardized(X)[::3], y[::3]) if quick else (standardized(X), y)
    n, d = X.shape
    learner = js.SVM(1.0, js.kernels.RBF(math.sqrt(d / 2)))
    ours = timed(lambda: js.leave_two_out(learner, X, y), repeats=1)
    assert np.isfinite(ours.result).all()

    def loop(pairs: list[tuple[int, int]], tol: float) -> np.ndarray:
        fits = (SVC(gamma=1 / d, tol=tol).fit(np.delete(X, pair, 0), np.delete(y, pair)) for pair in pairs)
        return np.array([fit.decision_function(X[[j, i]]) for fit, (i, j) in zip(fits, pairs, strict=True)])

    # The loop is timed at scikit-learn's loose default tolerance, and compared at a tight one.
    sample = sampled_pairs(n, 40 if quick else 150)
    peer_s = timed(lambda: loop(sample, 1e-3), repeats=1).run * math.comb(n, 2) / len(sample)
    # Most random pairs need no solving, so the comparison adds pairs of support vectors.
    support = SVC(gamma=1 / d).fit(X, y).support_.tolist()
    checked = sample[:30] + [(support[i], support[j]) for i, j in sampled_pairs(len(support), 50)]
    worst = disagreement([ours.result[[i, j], [j, i]] for i, j in checked], loop(checked, 1e-10))
    assert worst < 1e-5, worst
    work, note = f"RBF SVM, breast cancer, {n}×{d}, all pairs", f"peer scaled up from {len(sample)} fits"
    return [
        Row(work, "float64", ours.compile, ours.run, "scikit-learn's loop", peer_s, 100, worst, note=note)
    ]


CASES = (kernel_ridge, gaussian_process, svm)
