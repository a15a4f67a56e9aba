"""Which of several candidates is simplest, for the one-standard-error rule."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.pytree import Module
from jaxstab._core.tracing import is_concrete

# Hyperparameters whose names tell which way the fit gets simpler.
_LARGER = ("alpha", "lengthscale", "n_neighbors", "min_samples_leaf", "ccp_alpha")
_SMALLER = ("C", "components", "n_components", "count", "degree", "max_depth", "rounds", "n_estimators")


def _settings(node: Any, path: str = "") -> dict[str, Any]:
    """All that a learner holds, by dotted name."""
    if isinstance(node, Module):
        parts = {name: getattr(node, name) for name in node._field_names if name != "classes"}
    elif isinstance(node, tuple):
        parts = dict(zip(map(str, range(len(node))), node, strict=True))
    elif hasattr(node, "get_params") and not isinstance(node, type):
        parts = {k.replace("__", "."): v for k, v in node.get_params().items() if np.isscalar(v) or v is None}
    else:
        return {path: node}
    found = {f"{path}.type": type(node)}
    for name, part in parts.items():
        found |= _settings(part, f"{path}.{name}")
    return found


def _direction(name: str, setting: dict[str, Any]) -> int:
    """1 if a larger value is simpler, −1 if a smaller one is, and 0 if the name does not tell."""
    owner, _, last = name.rpartition(".")
    if last == "k":  # neighbours in a learner, and columns kept in a scikit-learn transform
        return 1 if issubclass(setting.get(f"{owner}.type", object), Learner) else -1
    return (last in _LARGER) - (last in _SMALLER)


def varied_setting(candidates: Sequence[Learner]) -> tuple[str, np.ndarray] | None:
    """The name and values of the one number in which the candidates differ, if there is one. None is inf."""
    settings = [_settings(each) for each in candidates]
    if any(setting.keys() != settings[0].keys() for setting in settings):
        return None
    if not is_concrete(candidates):
        raise ValueError(
            'rule="one-se" orders the candidates by their hyperparameters, so none may be traced.'
        )
    varied = [k for k, first in settings[0].items() if any(not np.array_equal(s[k], first) for s in settings)]
    if len(varied) != 1:
        return None
    values = [np.asarray(np.inf if each[varied[0]] is None else each[varied[0]]) for each in settings]
    if any(value.ndim or value.dtype.kind not in "iuf" for value in values):
        return None
    return varied[0], np.array(values, float)


def complexities(candidates: Sequence[Learner]) -> tuple[np.ndarray, str]:
    """Each one's rank, 0 for the simplest, and that order in words. It is the list's, unless a name tells."""
    if varied := varied_setting(candidates):
        name, values = varied
        if sign := _direction(name, _settings(candidates[0])):
            ranks = np.argsort(np.argsort(-sign * values, kind="stable")).astype(np.int32)
            return ranks, f"{'largest' if sign > 0 else 'smallest'} {name.rpartition('.')[2]}"
    return np.arange(len(candidates), dtype=np.int32), "first listed"
