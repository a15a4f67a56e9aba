"""How a prediction is read. The engine carries a pytree as one vector, and losses get the pytree back."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, PyTree, field


class Normal(NamedTuple):
    """A normal distribution for a row's y."""

    mean: Array
    variance: Array


def is_tree(prediction: PyTree) -> bool:
    return not jax.tree_util.all_leaves([prediction])


def host_outputs(learner: Any, outputs: Any, rows: int) -> np.ndarray:
    """What a learner outside JAX predicted for so many rows, as floats."""
    if isinstance(outputs, Mapping) or (isinstance(outputs, tuple) and len(outputs) != rows):
        raise TypeError(
            f"{learner.printed_name} runs outside JAX, so predict must return one array with a row for each "
            "input. Put the parts of a prediction in its columns."
        )
    return np.asarray(outputs, float)


def packed(predictions: PyTree, axes: int = 1) -> Array:
    """The leaves of a pytree end to end, after so many leading `axes`. One array stays as it is."""
    if not is_tree(predictions):
        return predictions
    leaves = jax.tree.leaves(predictions)
    return jnp.concatenate([leaf.reshape(*leaf.shape[:axes], -1) for leaf in leaves], axis=axes)


class Outline(Module):
    """The `structure` of one prediction that is a pytree, and the `shapes` of its leaves."""

    structure: Any = field(static=True)
    shapes: tuple[tuple[int, ...], ...] = field(static=True)

    @staticmethod
    def of(predictions: PyTree) -> "Outline":
        leaves, structure = jax.tree.flatten(predictions)
        return Outline(structure, tuple(leaf.shape[1:] for leaf in leaves))


def unpacked(outline: Outline | None, predictions: PyTree) -> PyTree:
    """The inverse of `packed`, along the last axis."""
    if outline is None:
        return predictions
    leaves = []
    start = 0
    for shape in outline.shapes:
        stop = start + math.prod(shape)
        leaves.append(predictions[..., start:stop].reshape(predictions.shape[:-1] + shape))
        start = stop
    return jax.tree.unflatten(outline.structure, leaves)


def mean_of(prediction: PyTree) -> Array | None:
    """The part of a prediction that stands for y: all of one array, or a pytree's `mean` if it has one."""
    if not is_tree(prediction):
        return prediction
    mean = prediction.get("mean") if isinstance(prediction, Mapping) else getattr(prediction, "mean", None)
    return None if callable(mean) else mean


def require_mean(prediction: PyTree) -> Array:
    if (mean := mean_of(prediction)) is None:
        raise TypeError(
            f"This needs a predicted value, but the learner predicts a {type(prediction).__name__} without "
            'a part named "mean". Return a dict or a NamedTuple that has one, or use a loss of your own.'
        )
    return mean


def probabilities(prediction: Array, output: str) -> Array:
    """The probability of each class, from one row's logits or probabilities."""
    if prediction.size > 1:
        return jax.nn.softmax(prediction) if output == "logits" else prediction
    last = prediction.reshape(())
    return jax.nn.sigmoid(jnp.stack([-last, last])) if output == "logits" else jnp.stack([1 - last, last])
