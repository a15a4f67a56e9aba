"""What `certify` and its relatives return."""

from typing import Any, Self

import jax
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flagged
from jaxstab._core.keys import is_too_wide_to_trace, key_or_fresh
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, evolve, field
from jaxstab._core.tracing import is_concrete, is_tracing
from jaxstab._inference.certificates.methods import width_of
from jaxstab._results import text
from jaxstab._results.interval import Headline
from jaxstab._results.table import Table
from jaxstab._workflows.fit import Fitted

_ROWS_PRINTED = 5
_NOT_ALL = "not a fit to all of them"


class Mixture(Flagged):
    """A random predictor: for each row it draws one of `models`, with the probabilities `weights`."""

    models: tuple[Fitted, ...]
    weights: Array

    def _drawn(self, answers: list[Array], key: Any) -> Array:
        rows = len(answers[0])
        key = key_or_fresh(key)
        draws: Array
        if isinstance(key, jax.Array):
            draws = jax.random.uniform(key, (rows,), np.float32)
            draws = draws if is_tracing() else np.asarray(draws)
        else:
            draws = np.random.default_rng(key).random(rows, np.float32)
        xp = namespace(answers, draws, self.weights)
        chosen = (draws[:, None] >= xp.cumsum(self.weights)[None, :-1]).sum(axis=1)
        return xp.take_along_axis(xp.stack(answers), expand_to(chosen, answers[0])[None], axis=0)[0]

    def outputs(self, X: Any, *, key: Any = None, offset: Any = None) -> Array:
        """`Fitted.outputs` of a model drawn for each row. Without a `key`, each call draws afresh."""
        return self._drawn([model.outputs(X, offset=offset) for model in self.models], key)

    def predict(self, X: Any, *, key: Any = None, offset: Any = None) -> Array:
        """`Fitted.predict` of a model drawn for each row. Without a `key`, each call draws afresh."""
        return self._drawn([model.predict(X, offset=offset) for model in self.models], key)


class _Proved(Headline):
    @property
    def premises(self) -> tuple[str, ...]:
        """In words, what the guarantee rests on beyond independent rows. Not inside jit."""
        return self.interval.premises

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, whose guarantee is then only "assumed"."""
        changed = super().replace(**changes)
        return evolve(changed, interval=changed.interval._untied()) if changes else changed

    def __repr__(self: Any) -> str:
        if not text.is_printable(self, self.lower):
            return f"{type(self).__name__}(lower={self.lower}, upper={self.upper}, ok={self.ok})"
        lines = [self._title(), *(self._body() if self.ok else []), *text.premise_lines(self.premises)]
        return "\n".join([*lines, *text.key_lines(self.key), *text.verdict_lines(self.findings)])

    def _limits_row(self) -> tuple[str, str, str]:
        level, side = text.level(self.delta), self.interval.side
        if side == "both":
            return f"{level} interval", text.limits(self.lower, self.upper), text.claim(self.interval)
        limit = text.number(self.upper if side == "upper" else self.lower, width_of(self, side))
        return f"{level} {side} limit", limit, text.claim(self.interval)


class Certificate(_Proved):
    """Proved limits on the true risk of `model`, which `covers` describes in words.

    - `model`: a `Fitted`; a `Mixture` for progressive validation; a pair of those for a difference
    - `estimate`: a mean of held-out losses, kept between the limits; NaN unless `ok`
    - `method`: the one that ran. On few rows, "ladder" gives way to "holdout"
    - `fitted_rows`: the positions in X of the rows that `model` was fitted on, in the order that it saw them
    - `sizes`: how many of the `n` rows or groups it was fitted on; for a `Mixture`, each of its models
    - `holdout_width`: what holding out 20% of the rows gives at the same δ. For one side, the distance from
      its estimate to its limit. It is only for comparison: taking the narrower interval voids both
    - `key`: what shuffled the rows. Pass it as `key=` to repeat the call
    """

    model: Any = field(static=False)
    fitted_rows: Array
    holdout_width: Array
    method: str
    n: int
    sizes: tuple[int, ...]
    unit: str
    learner_names: tuple[str, ...]
    loss_name: str
    key: Any = field(static=is_too_wide_to_trace, default=None)

    @property
    def covers(self) -> str:
        """Which model the interval is about, and what that was fitted on."""
        units = f"{self.n:,} {self.unit}s"
        subject = " and ".join(self.learner_names) + (", each" if len(self.learner_names) > 1 else "")
        if self.method == "bridge":
            return f"{subject} fitted on all {units}"
        if self.method == "progressive":
            return (
                f"{subject} drawn at random for each prediction from {len(self.sizes)} fits, to the first "
                f"{self.sizes[0]:,} up to {self.sizes[-1]:,} of the shuffled {units}; {_NOT_ALL}"
            )
        return f"{subject} fitted on a random {self.sizes[0]:,} of the {units}; {_NOT_ALL}"

    def _title(self) -> str:
        per_group = "; risk is per group" if self.unit == "group" else ""
        learners = " minus ".join(self.learner_names)
        return f"Certified risk of {learners}, {self.loss_name} loss (method: {self.method}{per_group})"

    def _body(self) -> list[str]:
        width = width_of(self, self.interval.side)
        rows = [("estimate", text.number(self.estimate, width), ""), self._limits_row()]
        if self.method != "holdout":
            name = "width" if self.interval.side == "both" else "margin"
            against = f"a plain 20% hold-out's is {text.number(self.holdout_width, width)}"
            rows.append((name, text.number(width, width), against))
        return [*text.table(rows), text.wrapped(f"It covers .model: {self.covers}.")]


class CertifiedChoice(_Proved):
    """The best of several learners, with limits that hold although the same rows chose it.

    `certificates` has one for each candidate. All hold at once, so any other choice is covered too.
    """

    index: Array
    certificates: tuple[Certificate, ...]
    candidates: tuple[Learner, ...]

    @property
    def certificate(self) -> Certificate:
        """The chosen learner's own, at its share of δ. Not inside jit."""
        if not is_concrete(self.index) or np.ndim(self.index):
            raise ValueError("The choice is traced, or is a batch. Read index and certificates instead.")
        return self.certificates[int(self.index)]

    @property
    def model(self) -> Any:
        """The model that the interval covers."""
        return self.certificate.model

    @property
    def learner(self) -> Learner:
        """The chosen candidate. Fitting it again gives a model that the interval does not cover."""
        return self.candidates[int(self.index)]

    @property
    def covers(self) -> str:
        """Which model the interval is about, and what that was fitted on."""
        return self.certificate.covers

    @property
    def unit(self) -> str:
        """What the risk is a mean over: "row" or "group"."""
        return self.certificates[0].unit

    @property
    def key(self) -> Any:
        """What shuffled the rows for all the candidates."""
        return self.certificates[0].key

    @property
    def table(self) -> Table:
        """The candidates, by their upper limits."""
        order = np.argsort([each.upper for each in self.certificates], kind="stable").tolist()
        columns: dict[str, Any] = {"learner": [" ".join(repr(self.candidates[k]).split()) for k in order]}
        for name in ("estimate", "lower", "upper"):
            columns[name] = [getattr(self.certificates[k], name) for k in order]
        return Table.of("index", order, columns)

    def _title(self) -> str:
        first, count = self.certificates[0], len(self.candidates)
        return f"Certified best of {count} learners, {first.loss_name} loss (method: {first.method})"

    def _body(self) -> list[str]:
        covers = text.wrapped(f"It covers .model: {self.covers}. All these intervals hold at once:")
        return [*text.table([self._limits_row()]), covers, *self.table.lines(_ROWS_PRINTED)]
