"""The optional parts of the learner contract."""

from jaxstab._contracts.inputs import Intake, MixedTable, Points, Predicted, RowGroups, RowNumbers, RowSets
from jaxstab._contracts.learner import (
    IMPRECISE,
    NOT_CONVERGED,
    UNDETERMINED,
    BlockRefits,
    Doubles,
    Singles,
    SparseRefits,
    Work,
)
from jaxstab._contracts.smoother import FactoredSmoother, StoredSmoother
from jaxstab._contracts.transform import TransformRefits
from jaxstab._contracts.wrapper import HostLearner, Wrapper
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.pytree import Span, indices, take
from jaxstab._runtime.device import Device

__all__ = [
    "IMPRECISE",
    "NOT_CONVERGED",
    "UNDETERMINED",
    "BlockRefits",
    "Device",
    "Doubles",
    "FactoredSmoother",
    "Flags",
    "HostLearner",
    "Intake",
    "Kind",
    "MixedTable",
    "Points",
    "Predicted",
    "RowGroups",
    "RowNumbers",
    "RowSets",
    "Singles",
    "Span",
    "SparseRefits",
    "StoredSmoother",
    "TransformRefits",
    "Work",
    "Wrapper",
    "indices",
    "take",
]
