"""Right-censored outcomes."""

from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, stop_gradient
from jaxstab._core.pytree import Array, Module, field, is_concrete
from jaxstab._data.arrays import count_rows
from jaxstab._data.checks import flag_or_raise

BAD_OUTCOME = Kind(
    "bad-outcome",
    "Survival has a negative time, or an event that is missing or neither 0 nor 1, in {rows}",
    "The time comes first. Mark the events by a comparison, as in js.Survival(time, status == 2).",
)
ONLY_CONCORDANCE = (
    "would treat a censored time as observed, though it is only a lower limit. Use js.evaluate, or "
    'metric="concordance" in js.compare, js.select and js.importance.'
)


class Survival(Module):
    """A censored outcome, to pass as y: each row's `time`, and whether its `event` happened then.

    A row whose `event` is false or 0 is only known to have lasted that long.
    """

    time: Any = field(static=False)
    event: Any = field(static=False)


def check_survival(y: Survival, learner: Learner, loss: Any) -> Flags:
    """Raises unless all suit a censored y. Faults in a traced one are flagged."""
    if not learner.takes_survival:
        raise ValueError(
            f"{learner.printed_name} takes no js.Survival, since it would treat a censored time as observed. "
            "Use js.Cox, or one of scikit-survival's estimators in js.from_sklearn, and tune it by js.select "
            'with metric="concordance". A learner of your own sets takes_survival = True.'
        )
    if loss is not None:
        raise ValueError(
            f"A loss {ONLY_CONCORDANCE} For a censored likelihood of your own, pass y as a dict."
        )
    if np.ndim(y.time) != 1 or np.ndim(y.event) != 1:
        raise ValueError("Survival takes one time and one event for each row, as two vectors or series.")
    count_rows(y=y)
    event = y.event.astype(np.float32)
    flags = flag_or_raise(BAD_OUTCOME, (y.time.astype(np.float32) < 0) | ((event != 0) & (event != 1)))
    if is_concrete(event) and not event.any():
        raise ValueError("Survival has no event: every time is censored. event is true where it happened.")
    return flags


def urgency(y: Survival) -> Array:
    """Integers that are larger for earlier times, and odd for events.

    Two rows are known to end in the order of these if the larger is odd. So an event precedes a time that
    is censored at the same moment, and two events at one moment have no order.
    """
    xp = namespace(y)
    time = stop_gradient(y.time)
    later = len(time) - xp.searchsorted(xp.sort(time), time, side="right")
    return 2 * later.astype(np.int32) + (y.event == 1).astype(np.int32)
