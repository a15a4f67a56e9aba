"""Net benefit, of which a decision curve is drawn (Vickers and Elkin, 2006)."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.numerics import safe_sqrt
from jaxstab._core.pytree import Array, Numeric, evolve, field
from jaxstab._results.moments import Stability
from jaxstab._risk.approximate import _reach, standard_error
from jaxstab.metrics._means import Linear, Metric, Shape
from jaxstab.metrics._moments import JointMoments, Limits, quantile
from jaxstab.metrics._readings import Decoder, Need
from jaxstab.metrics._scores import ScoreStatistic, ScoreTable, Terms

# A limit is judged by the variance that more treated rows would bring. This share is set by simulation.
_SHARE = 1 / 3


class _Benefits(ScoreStatistic):
    """A mean, but read from the table, since the sums over pairs grow as the square of the thresholds."""

    threshold: Numeric

    def terms(self, table: ScoreTable) -> Terms:
        units, rows = table.scorer.units, table.kept()[0]
        decoder = evolve(table.scorer.decoder, threshold=self.threshold, tie=table.first.tie)
        gain = jnp.where(table.outcomes[:, 0] == 1, 1, -self.threshold / (1 - self.threshold))

        def benefit(scores: Array, gain: Array) -> Array:
            return jnp.where(jnp.isnan(scores), jnp.nan, jnp.where(decoder.exceeds(scores), gain, 0))

        own = benefit(table.first.scores[:, 0], gain)
        changes = benefit(table.after()[..., 0], gain[rows][:, None]) - own[rows][:, None]
        found = table.terms(units.mean_within(units.total(own)), changes, Flags())
        return found._replace(baseline=units.share @ gain / jnp.sum(units.share))


class NetBenefit(Metric):
    """Of treating the rows whose probability exceeds `threshold`: `(TP − FP·threshold/(1 − threshold))/n`.

    Its baseline is that of treating all; treating none has 0. A list of thresholds gives a row for each,
    which `js.plot.decision` draws.

    >>> js.metrics.NetBenefit(0.2).name
    'net_benefit@0.2'
    """

    threshold: Any = field(static=True)

    def __post_init__(self) -> None:
        given = np.ravel(self.threshold).tolist()
        if not (given and all(isinstance(each, float) and 0 < each < 1 for each in given)):
            raise ValueError(f"NetBenefit takes probabilities between 0 and 1; got {self.threshold!r}.")

    @property
    def name(self) -> str:
        """Its key in the result of `js.evaluate`."""
        return f"net_benefit@{self.threshold:g}" if np.ndim(self.threshold) == 0 else "net_benefit"

    @property
    def _range(self) -> tuple[float, float]:  # type: ignore[override]
        return -self.threshold / (1 - self.threshold), 1.0

    def _title(self, decoder: Decoder) -> str:
        return f"Net benefit at {self.threshold:g}"

    def _need(self, decoder: Decoder, shape: Shape) -> Need:
        if np.ndim(self.threshold):
            raise ValueError("Only js.evaluate takes many thresholds. Pass one, as in NetBenefit(0.2).")
        self._require_probabilities(decoder)
        return _Benefits(self.threshold)

    def _linear(self, joint: JointMoments) -> Linear:
        unseen = (1 + self._range[0] ** 2) / joint.rows**2
        return super()._linear(joint)._replace(trials=joint.size, unseen=unseen)

    def _limits(self, linear: Linear, s: Stability, joint: JointMoments, delta: Array) -> Limits:
        t = quantile(delta, joint.size)
        error = safe_sqrt(standard_error(s) ** 2 + linear.unseen)
        down, up = _reach(t, error, _SHARE * np.abs(self._range, dtype=t.dtype) / joint.rows)
        return linear.estimate - down, linear.estimate + up
