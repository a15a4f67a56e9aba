"""What the leave-one-out and leave-two-out refits measured."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxstab._core.flags import worded
from jaxstab._core.numerics import linearised, sample_size
from jaxstab._core.pytree import Array, Module, Numeric, field
from jaxstab._results.interval import Interval
from jaxstab._results.record import Claim
from jaxstab._results.text import Report, is_printable

DEFAULT_ORDERS = (1.0, 2.0, 4.0, 8.0, 16.0, math.inf)


def check_orders(orders: object) -> tuple[float, ...]:
    """The requested orders, sorted, with 1 and 2, which the intervals need."""
    try:
        chosen = {float(q) for q in np.atleast_1d(np.asarray(orders, float))}
    except (TypeError, ValueError):
        chosen = {math.nan}
    if not all(q >= 1 for q in chosen):
        raise ValueError(f"orders must be numbers of at least 1, or math.inf; got {orders!r}.")
    return tuple(sorted(chosen | {1.0, 2.0}))


def order_position(orders: tuple[float, ...], q: float) -> int:
    if q not in orders:
        measured = ", ".join(f"{order:g}" for order in orders)
        raise ValueError(f"Order {q:g} was not measured, only {measured}. Add it to orders=.")
    return orders.index(q)


def shift_of_folds(influence: Array) -> Array:
    """`Stability.shift`. The folds' mean influence is the slope of the learning curve."""
    folds = influence.shape[-1]
    return influence.mean(axis=-1) * ((folds - 2) / folds)


class Pairs(Module):
    """Which pairs of the `n` units were left out. Pass it as `pairs=` to use the same ones again.

    Either all of them, or every pair among the `influential` units plus `sampled` more, spread evenly
    over the units in a shuffled `order`. With so many `folds`, it is every two of those, and unit u is in the
    fold `fold_of[u]`.
    """

    n: int
    sampled: int = 0
    influential: Array | None = field(default=None, repr=False)
    order: Array | None = field(default=None, repr=False)
    folds: int | None = None
    fold_of: Array | None = field(default=None, repr=False)

    @property
    def sets(self) -> int:
        """How many sets were left out in turn: the folds, or else the units."""
        return self.folds or self.n

    @property
    def total(self) -> int:
        """How many pairs of those there are."""
        return math.comb(self.sets, 2)

    @property
    def fits(self) -> int:
        """The fits of one learner: to all rows, without each set, and without each pair."""
        return 1 + self.sets + self.count

    @property
    def is_all(self) -> bool:
        return self.order is None

    @property
    def count(self) -> int:
        """The number of pairs planned."""
        if self.influential is None:
            return self.total
        return self.sampled + math.comb(self.influential.shape[-1], 2)

    def __str__(self) -> str:
        if self.folds is not None:
            return f"{self.folds} folds"
        if self.is_all:
            return f"all {self.total:,} pairs"
        return f"{self.count:,} sampled pairs of {self.total:,}"


class Refitted(Report):
    """A result that says what was left out, and at what cost."""

    @property
    def _plan(self) -> Pairs:
        return self.pairs  # type: ignore[attr-defined]

    @property
    def _learners(self) -> int:
        return 1

    @property
    def folds(self) -> int | None:
        """The number of folds, or None if each row or group was left out."""
        return self._plan.folds

    @property
    def fits(self) -> int:
        """How many fits it took, whether by refitting or by a fast path."""
        return self._learners * self._plan.fits

    @property
    def _effort(self) -> str:
        return f"{self._plan}, {self.fits:,} fits"


class NamedIntervals(Refitted):
    """A result that is read as a mapping from its `names` to its `intervals`."""

    intervals: tuple[Interval, ...]

    if TYPE_CHECKING:  # each subclass places it among its own fields

        @property
        def names(self) -> tuple[Any, ...]: ...

    _brief = ("names",)

    def _position(self, name: Any) -> int | None:
        return self.names.index(name) if name in self.names else None

    def __getitem__(self, name: Any) -> Interval:
        if (position := self._position(name)) is None:
            raise KeyError(f"There is no {name!r} here, only {', '.join(map(str, self.names))}.")
        return worded(self.intervals[position], self._wording)

    def __contains__(self, name: object) -> bool:
        return self._position(name) is not None

    def __iter__(self) -> Iterator[Any]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def keys(self) -> tuple[Any, ...]:
        """The names, in the order asked for."""
        return self.names

    def items(self) -> list[tuple[Any, Interval]]:
        """Each name with its interval."""
        return [(name, self[name]) for name in self.names]

    @property
    def guarantee(self) -> str:
        """What each interval may claim."""
        return self.intervals[0].guarantee

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return self.table.to_pandas()  # type: ignore[attr-defined]


class Stability(Claim):
    """The stability of a learner on one sample.

    With `ℓ_j` the loss on row j of the model fitted without j, and `D_ij` its change when row i is
    removed as well:

    - `losses`, `estimate`, `variance`: the `ℓ_j`, their mean and their sample variance
    - `beta(q)`: the L_q norm of `D_ij`
    - `cross`: the mean of `D_ij·D_ji`; `cross_error`: its standard error from sampling pairs
    - `influence`: for each i, the mean of `D_ij`
    - `deleted_changes`: for each i, the estimate minus the estimate without row i
    - `v_del`: their sum of squares, less what sampling pairs adds to it
    - `pairs`: which pairs were used
    - `weights`: the sampling weights `w_j`, scaled to mean 1, or None. With them the estimate is the mean of
      `w_j·ℓ_j`, `variance` is that of `w_j·(ℓ_j − estimate)`, and `w_j·D_ij` stands for `D_ij`

    With folds, `ℓ_j` is the loss of the model without j's fold, and `D_ab` the change in fold b's mean loss.
    `influence` then has an entry for each fold, `cross` is centred, and β and `v_del` are not measured.
    """

    losses: Array
    estimate: Array
    variance: Array
    betas: Array
    cross: Array
    cross_error: Array
    influence: Array
    deleted_changes: Array
    v_del: Array
    pairs: Pairs
    n: int
    orders: tuple[float, ...] = field(static=True)
    range: tuple[float, float] = field(static=True)
    zero_one: bool = False
    difference: bool = False
    unit: str = "row"
    guarantee: str = "plug-in"
    weights: Array | None = field(default=None, kw_only=True)

    @property
    def effective_n(self) -> Numeric:
        """`(Σw)²/Σw²`: about how many equally weighted units would be as informative. Without weights, n."""
        if self.weights is None:
            return self.n
        return self.weights.sum(axis=-1) ** 2 / (self.weights**2).sum(axis=-1)

    @property
    def _size(self) -> Numeric:
        return sample_size(self.n, self.weights)

    @property
    def _terms(self) -> Array:
        return linearised(self.losses, self.estimate, self.weights)

    @property
    def _units(self) -> str:
        weighted = "" if self.weights is None else f", weighted (effective size {self.effective_n:,.0f})"
        return f"{self.n:,} {self.unit}s{weighted}"

    @property
    def shift(self) -> Array:
        """With folds: the risk of a fold's model less that of the fit to all rows, if risk falls as 1/n."""
        if self.pairs.folds is None:
            raise ValueError("The shift is that of folds, but here each row or group was left out.")
        return shift_of_folds(self.influence)

    def _require_rows(self, what: str) -> None:
        if self.pairs.folds is not None:
            raise ValueError(
                f"{what} needs each {self.unit} left out, but this result is of {self.pairs}. "
                "Pass folds=None, or use js.stability."
            )

    def beta(self, q: float) -> Array:
        """The L_q norm of the change in held-out loss when one more row is removed."""
        self._require_rows("β")
        return self.betas[..., order_position(self.orders, q)][()]

    def __repr__(self) -> str:
        if not is_printable(self, self.estimate):
            return f"Stability(n={self.n}, {self.pairs}, batch={np.shape(self.estimate)})"
        cross = f"cross = {self.cross:.4g}"
        if self.pairs.folds is None:
            betas = ", ".join(f"β{q:g} = {b:.4g}" for q, b in zip(self.orders, self.betas, strict=True))
            lines = [
                f"leave-one-out estimate {self.estimate:.5g}",
                betas.replace("βinf", "β∞"),
                f"{cross}, v_del = {self.v_del:.4g}",
            ]
        else:
            lines = [f"held-out estimate {self.estimate:.5g}", f"{cross}, shift = {self.shift:.4g}"]
        return "\n  ".join([f"Stability on {self._units}, {self.pairs}", *lines, *map(str, self.findings)])
