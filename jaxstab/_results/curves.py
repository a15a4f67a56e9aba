"""Confidence limits from independent repeats, and curves of how often a notion of stability fails."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import for_each_row, namespace, normal_quantile, safe_power, unless_failed
from jaxstab._core.pytree import Array, Numeric, evolve, field, is_concrete
from jaxstab._results.interval import check_delta, check_side
from jaxstab._results.record import Claim
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import working_dtype

_NEWTON_STEPS = 8
_BISECTIONS = 48


def as_dtype(xp: Any, value: Numeric, dtype: Any) -> Array:
    """`asarray`, narrowed where a float64 result is read inside a trace with 64-bit mode off."""
    return xp.asarray(value, dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))


def weighted_norm(values: Array, weights: Numeric, q: Numeric) -> Array:
    """`(Σ weights·values^q)^(1/q)` over the last axis, for values ≥ 0, without underflow. q may be inf."""
    xp = namespace(values, weights, q)
    values = xp.where(weights > 0, values, 0)
    q = as_dtype(xp, q, values.dtype)
    largest = xp.max(values, axis=-1)
    scale = xp.where(largest > 0, largest, 1)
    order = xp.where(q == math.inf, 1, q)
    total = xp.sum(weights * safe_power(values / scale[..., None], order[..., None]), axis=-1)
    return xp.where(q == math.inf, largest, scale * safe_power(total, 1 / order))


@cached_jit
def _traced_beta_quantile(a: Array, b: Array, level: Array) -> Array:
    # betainc's logarithm is off by about eps·n·log n, which shows in float32: err on the wide side.
    level = level * jnp.exp(-jnp.finfo(level.dtype).eps * (a + b) * jnp.log(a + b))
    fixed = jax.lax.stop_gradient(level)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = jax.scipy.special.betainc(a, b, jax.nn.sigmoid(middle)) < fixed
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    reach = jnp.full_like(a + b + fixed, 40)
    logit = jax.lax.fori_loop(0, _BISECTIONS, halve, (-reach, reach))[0]
    log_slope = a * jax.nn.log_sigmoid(logit) + b * jax.nn.log_sigmoid(-logit)
    # This adds zero, and the implicit derivative in `level`.
    return logit + (level - fixed) / jnp.exp(log_slope - jax.scipy.special.betaln(a, b))


def binomial_limit(count: Array, trials: int, delta: Array, side: str = "upper") -> Array:
    """Clopper and Pearson's exact limit on a probability."""
    xp = namespace(count, delta)
    # An upper limit is one minus the lower limit for the other outcome.
    seen = count if side == "lower" else trials - count
    a = xp.maximum(seen, 1)
    b = trials - a + 1
    if xp is np:
        from scipy.special import betainccinv, betaincinv

        a, b = np.float64(a), np.float64(b)
        limit = betaincinv(a, b, delta) if side == "lower" else betainccinv(b, a, delta)
    else:
        dtype = working_dtype((count, delta))
        logit = _traced_beta_quantile(*(jnp.asarray(x, dtype) for x in (a, b, delta)))
        # The search resolves one minus an upper limit, so only to eps.
        upper = jnp.minimum(jax.nn.sigmoid(-logit) + 4 * jnp.finfo(dtype).eps, 1)
        limit = jax.nn.sigmoid(logit) if side == "lower" else upper
    return xp.where(seen > 0, limit, 0 if side == "lower" else 1)


def chernoff_upper(mean: Array, trials: int, delta: Numeric) -> Array:
    """An upper limit on the expectation of independent values in [0, 1] (Hoeffding 1963, Theorem 1).

    It solves `trials·KL(mean ‖ m) = log(1/delta)`. That is convex in `t = −log(1 − m)`, so Newton's steps
    from above stay above the root.
    """
    xp = namespace(mean, delta)
    mean = np.asarray(mean, np.float64) if xp is np else jnp.asarray(mean)
    edge = 1 - float(np.finfo(mean.dtype).eps)
    p = xp.clip(mean, 1e-30, edge)
    budget = -xp.log(delta) / trials
    entropy = -p * xp.log(p) - (1 - p) * xp.log1p(-p)
    bernstein = p + xp.sqrt(2 * p * budget) + 2 * budget
    t = xp.where(bernstein < edge, -xp.log1p(-xp.minimum(bernstein, edge)), (budget + entropy) / (1 - p))
    for _ in range(_NEWTON_STEPS):
        m = -xp.expm1(-t)
        t = t - ((1 - p) * t - p * xp.log(m) - entropy - budget) / (1 - p / m)
    return -xp.expm1(-t)


def norm_limit(values: Array, q: Numeric, width: Any, delta: float | Array, side: str) -> Array:
    """A limit on `(E values^q)^(1/q)` from independent values in [0, width] along the last axis.

    It is rigorous for a finite width. Otherwise it is a normal approximation on the log scale.
    """
    xp = namespace(values, q, width, delta)
    trials = values.shape[-1]
    values = np.asarray(values, np.float64) if xp is np else jnp.asarray(values)
    q = xp.asarray(q, values.dtype)
    order = xp.where(q == math.inf, 1, q)
    norm = weighted_norm(values, 1 / trials, order)
    if not is_concrete(width) or np.isfinite(width).all():
        mean = safe_power(norm / xp.where(width > 0, width, 1), order)
        if side == "upper":
            limit = width * chernoff_upper(mean, trials, delta) ** (1 / order)
        else:
            limit = width * safe_power(1 - chernoff_upper(1 - mean, trials, delta), 1 / order)
    else:
        relative = safe_power(values / xp.where(norm > 0, norm, 1)[..., None], order[..., None])
        error = safe_power(xp.var(relative, axis=-1) / max(trials - 1, 1), 0.5) * normal_quantile(delta)
        limit = norm * xp.exp((error if side == "upper" else -error) / order)
    return xp.where(q == math.inf, width if side == "upper" else xp.max(values, axis=-1), limit)


ORDER_MATTERS = Kind(
    "order-dependent",
    "This learner is not declared symmetric, and these notions assume that the order of the rows does not "
    "matter. The results are means over the position of the row, which may hide a worse one",
    "If order does not matter, set `symmetric = True` in its class.",
    fails=False,
)
NOTIONS = ("cv", "overlap", "training", "weak_hypothesis", "weak_error")
_POINTS = 32
_SHOWN_RATES = (0.1, 0.01, 0.0)
# Two losses that differ by fewer units in their last place than this are the same loss.
ROUNDING_UNITS = 16


def with_side(limit: Callable[..., Array], ok: Any, delta: Any, side: str, most: float = math.inf) -> Any:
    """`limit(delta, side)`, or `(lower, upper)` at half of `delta` each. Unless `ok`: 0 and `most`."""
    check_side(side)
    delta = check_delta(delta)
    if side == "both":
        return tuple(with_side(limit, ok, delta / 2, each, most) for each in ("lower", "upper"))
    return unless_failed(ok, limit(delta, side), most if side == "upper" else 0.0)


def _argument(name: str, value: Any, low: float, high: float) -> Array:
    if not is_concrete(value):
        return value
    value = np.asarray(value, float)
    if not np.all((value >= low) & (value <= high)):
        raise ValueError(f"{name} must lie in [{low:g}, {high:g}]; got {value}.")
    return value


class Curve(Claim):
    """One notion's failure rate η(β): the probability that replacing one of `m` rows changes more than β.

    - `betas`, `etas`: the corners of a falling staircase that starts at β = 0. η(β) is the least of the
      `etas` whose β is no larger
    - `m`, `range`, `notion`: the training size, the loss's range, and which change is measured
    - `guarantee`: "simulated" from independent draws, "approximate" if those were measured with noise,
      "plug-in" from one sample
    - `lower_limit`: the change is a maximum over some points only, so the true η and β may be larger.
      Confidence limits then describe that maximum, and certify nothing about the notion
    - `trials`: the number of independent draws, or None for one sample
    - `exact`: False if a one-sample curve is rounded up to its corners, or counts only some of the pairs

    Every method takes arrays too, and broadcasts them against a batch of curves.
    """

    betas: Array
    etas: Array
    m: int
    notion: str
    range: tuple[float, float] = field(static=True)
    guarantee: str = "plug-in"
    lower_limit: bool = False
    trials: int | None = None
    exact: bool = True

    def failure(self, beta: Any, *, delta: Any = None, side: str = "upper") -> Any:
        """The share of changes above `beta`; with `delta`, its exact binomial limit.

        `side="both"` gives `(lower, upper)`. Each limit holds for one `beta` chosen in advance.
        """
        beta = _argument("beta", beta, 0, math.inf)
        xp = namespace(self, beta)
        reached = self.betas <= as_dtype(xp, beta, self.betas.dtype)[..., None] * self._slack
        rate = xp.min(xp.where(reached, self.etas, 1), axis=-1)
        if delta is None:
            return unless_failed(self.ok, rate, math.nan)
        count = xp.round(rate * self._independent_trials())

        def limit(delta: Array, side: str) -> Array:
            rate = self._rate_limit(count, delta, side)
            return rate if side == "lower" else namespace(rate, beta).where(beta < self._width, rate, 0)

        return with_side(limit, self.ok, delta, side, 1.0)

    def beta(self, failure: Any, *, delta: Any = None, side: str = "upper") -> Any:
        """The least β that fails at most this often; with `delta`, its exact limit, an order statistic.

        Where the trials are too few to vouch for so low a rate, the upper limit is the range's length.
        """
        failure = _argument("failure", failure, 0, 1)[..., None]

        def least(allowed: Array) -> Array:
            xp = namespace(self, allowed)
            return xp.min(xp.where(allowed, self.betas, self._width), axis=-1)

        if delta is None:
            return unless_failed(self.ok, least(self.etas <= failure * self._slack), math.nan)
        above = np.arange(self._independent_trials(), -1, -1)
        return with_side(
            lambda *level: least(self._rate_limit(above, *level) <= failure), self.ok, delta, side
        )

    def points(self, delta: Any = None) -> tuple[Array, Array]:
        """`(betas, etas)`: a few points, of which a bound may choose the best.

        For a simulated curve `η(betas[k]) ≤ etas[k]` holds for all k at once with probability `1 − delta`.
        A one-sample curve, or `delta=None`, gives point estimates. The first β is 0; for a bounded loss the
        last point is (the range's length, 0). How many there are depends on shapes alone.
        """
        xp = namespace(self, delta)
        corners = self.betas.shape[-1]
        if self.trials is None:
            rates = np.append(np.geomspace(0.5, 1 / (self.m * (self.m + 1)), 2 * _POINTS), 0)
            chosen = xp.minimum(xp.sum(self.etas[..., None, :] > rates[:, None], axis=-1), corners - 1)
        else:
            # Ranks are fixed before the draws. Fewer than k changes lie above β only if the k-th largest
            # is at most β, so the binomial limit at a rank holds with ties too.
            ranks = np.unique(np.round(np.geomspace(1, self.trials, _POINTS)).astype(int))[::-1]
            chosen = np.broadcast_to(corners - ranks, (*self.betas.shape[:-1], len(ranks)))
        chosen = xp.concatenate([xp.sum(self.betas <= 0, axis=-1, keepdims=True) - 1, chosen], -1)
        betas, etas = (xp.take_along_axis(values, chosen, -1) for values in (self.betas, self.etas))
        if self.trials is not None and delta is not None:
            share = check_delta(delta) / etas.shape[-1]
            etas = as_dtype(xp, binomial_limit(xp.round(etas * self.trials), self.trials, share), betas.dtype)
        if math.isfinite(self._width):
            betas = xp.concatenate([betas, xp.full_like(betas[..., :1], self._width)], -1)
            etas = xp.concatenate([etas, xp.zeros_like(etas[..., :1])], -1)
        ok = xp.asarray(self.ok)[..., None]
        return unless_failed(ok, betas, math.inf), unless_failed(ok, etas, 1.0)

    def norm(self, q: Any, *, delta: Any = None, side: str = "upper") -> Any:
        """The L_q norm of the change; with `delta`, a limit for one `q` chosen in advance.

        The limit is rigorous (Chernoff's) for a bounded loss, and a normal approximation otherwise.
        """
        if self.notion in ("training", "uniform_hypothesis"):
            raise ValueError(f"{self.notion} stability is not that of one random change, so it has no norm.")
        q = _argument("q", q, 1, math.inf)
        changes = self.betas[..., 1:]
        if delta is None:
            weights = self.etas[..., :-1] - self.etas[..., 1:] if self.trials is None else 1 / self.trials
            return unless_failed(self.ok, weighted_norm(changes, weights, q), math.nan)
        self._independent_trials()
        return with_side(functools.partial(norm_limit, changes, q, self._width), self.ok, delta, side)

    @property
    def _width(self) -> float:
        return self.range[1] - self.range[0]

    @property
    def _slack(self) -> float:
        return 1 + 4 * float(np.finfo(self.betas.dtype).eps)

    def _rate_limit(self, count: Array, delta: Array, side: str) -> Array:
        # Only a lower limit on a maximum pays for both rates: an upper one need only cover the larger.
        rates = 2 if self.notion == "training" and side == "lower" else 1
        return binomial_limit(count, self._independent_trials(), delta / rates, side)

    def _independent_trials(self) -> int:
        if self.notion == "uniform_hypothesis":
            raise ValueError("No number of draws limits a supremum: this curve has no confidence limits.")
        if self.trials is None:
            raise ValueError(
                "This curve comes from one sample, whose pairs of rows are not independent, so it has no "
                "confidence limits. Leave delta out, or draw fresh samples with js.simulate."
            )
        return self.trials

    def _summary(self) -> str:
        betas = ", ".join(f"{self.beta(rate):.3g}" for rate in _SHOWN_RATES)
        rates = ", ".join(f"{rate:g}" for rate in _SHOWN_RATES)
        notes = ["a lower limit"] if self.lower_limit else []
        if not self.exact:
            notes.append("not every pair exactly")
        noted = f" ({'; '.join(notes)})" if notes else ""
        return f"η(0) = {self.failure(0.0):.3g}; β = {betas} at η = {rates}{noted}"

    def __repr__(self) -> str:
        head = f"Curve of {self.notion} stability at m = {self.m:,} ({self.guarantee})"
        if not is_concrete(self) or self.betas.ndim > 1:
            return f"{head}, batch={self.betas.shape[:-1]}"
        return "\n  ".join([head, self._summary(), *map(str, self.findings)])


def beyond_rounding(change: Array, size: Array) -> Array:
    """`|change|`, or 0 where it is within the rounding of losses of this size. NaN passes through."""
    change = jnp.abs(change)
    return jnp.where(change <= ROUNDING_UNITS * jnp.finfo(change.dtype).eps * size, 0, change)


def loss_change(new: tuple[Array, Array], old: tuple[Array, Array], typical: tuple[Array, Array]) -> Array:
    """New losses less old ones, or 0 where that is rounding. Each argument is `(predictions, losses)`.

    A loss near 0 inherits more rounding from its prediction than its own size suggests. So a change is also
    none if the predictions agree to rounding, unless the loss jumps there.
    """
    old = for_each_row(old[0], new[0]), for_each_row(old[1], new[1])
    change = new[1] - old[1]
    eps = float(jnp.finfo(old[1].dtype).eps)
    prediction_size, loss_size = (jnp.mean(jnp.abs(values)) for values in typical)
    agree = jnp.abs(new[0] - old[0]) <= ROUNDING_UNITS * eps * (jnp.abs(old[0]) + prediction_size)
    agree = jnp.all(agree, axis=tuple(range(change.ndim, agree.ndim)))
    own_rounding = ROUNDING_UNITS * eps * jnp.abs(old[1])
    allowed = jnp.where(agree, own_rounding + eps**0.5 * jnp.maximum(loss_size, 1), own_rounding)
    return jnp.where(jnp.abs(change) <= allowed, 0, change)


def curve_of(changes: Array, *, independent: bool, flags: Flags, **labels: Any) -> Curve:
    """The exact curve of these absolute changes, of which rounding has been removed."""
    xp = namespace(changes)
    count = changes.shape[-1]
    betas = xp.concatenate([xp.zeros_like(changes[..., :1]), xp.sort(changes, axis=-1)], axis=-1)
    etas = xp.broadcast_to((np.arange(count, -1, -1) / count).astype(changes.dtype), betas.shape)
    if independent:
        labels = {"guarantee": "simulated", "trials": count, **labels}
    return Curve(betas, etas, _flags=flags, **labels)


def training_curve(cv: Curve, overlap: Curve) -> Curve:
    """The larger of the two failure rates at each β."""
    xp = namespace(cv, overlap)
    if cv.trials is not None:
        return evolve(cv, notion="training", betas=xp.maximum(cv.betas, overlap.betas))
    # Where either curve's corners are passed, in order, each keeps the rate of its own last corner.
    betas = xp.concatenate([cv.betas, overlap.betas], axis=-1)
    order = xp.argsort(betas, axis=-1, stable=True)
    passed = xp.cumsum(order < cv.betas.shape[-1], axis=-1)
    others = np.arange(1, betas.shape[-1] + 1) - passed
    rates = [
        xp.take_along_axis(c.etas, xp.maximum(k - 1, 0), -1) for c, k in ((cv, passed), (overlap, others))
    ]
    betas = xp.take_along_axis(betas, order, -1)
    exact = cv.exact and overlap.exact
    return evolve(cv, notion="training", betas=betas, etas=xp.maximum(*rates), exact=exact)


class Notions(Claim):
    """A result with the curves `cv`, `overlap`, `weak_hypothesis` and `uniform_hypothesis`."""

    @property
    def training(self: Any) -> Curve:
        """The larger of the CV and the overlap failure rate."""
        return training_curve(self.cv, self.overlap)

    @property
    def _notions(self) -> tuple[str, ...]:
        """Those that were measured. Weak error stability needs fresh points."""
        return NOTIONS if getattr(self, "fresh", 0) else NOTIONS[:-1]

    def _curve_lines(self: Any) -> list[str]:
        return [
            *(f"{notion + ':':17}{getattr(self, notion)._summary()}" for notion in self._notions),
            f"uniform_hypothesis: β ≥ {self.uniform_hypothesis.beta(0):.3g} (a lower limit)",
            *map(str, self.findings),
        ]
