"""Fitting a learner to all rows, and predicting with it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, with_offset
from jaxstab._contracts.learner import Learner, fit_rows, predict_rows, predict_trees, require_class_scores
from jaxstab._contracts.predictions import probabilities
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flagged, Flags
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, field, is_concrete, is_given
from jaxstab._data.checks import DUPLICATES, LONE_CLASS, without_harmless_blur
from jaxstab._data.problem import prepare, read_new_rows
from jaxstab._data.tables import Schema
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import fit_flags, prediction_status
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import cast, computing_in, evaluate, interruptibly, working_dtype
from jaxstab.losses import _predicted_class

_outputs = cached_jit(predict_trees)


@cached_jit.static("read", "output")
def _read_each(read: Any, output: str, outputs: Array) -> Array:
    return jax.vmap(lambda each: read(each, output))(outputs)


@cached_jit
def _fit(learner: Learner, X: PyTree, y: PyTree, metadata: Metadata) -> tuple[PyTree, Flags]:
    model = fit_rows(learner, X, y, metadata)
    outputs = predict_rows(learner, model, with_offset(X, metadata))
    require_class_scores(learner, outputs.shape[1:])
    status = prediction_status(jnp.asarray(learner.fit_status(model)), outputs)
    return model, learner.input_flags(X, y) | learner.status_flags(status) | fit_flags(status)


class Fitted(Flagged):
    """A learner with its `model`, fitted to all rows."""

    learner: Learner
    model: PyTree = field(static=False, repr=False)
    _dtype: str = field(repr=False)
    _columns: Any = field(static=True, repr=False)
    _row_shapes: Any = field(static=True, repr=False)
    # The shape of a row's offset, if any. While None, it leaves a stored fit's structure as it was.
    _offset_shape: Any = field(static=is_given, default=None, kw_only=True, repr=False)

    @property
    def _schema(self) -> Schema:
        return Schema(self._columns, self._row_shapes)

    def outputs(self, X: Any, *, offset: Any = None) -> PyTree:
        """What the learner's `predict` returns for each row: values, logits, probabilities or margins.

        A frame's columns are taken by name. A model fitted with an `offset` needs that of the new rows:
        one for each, or a number for all.
        """
        if is_concrete(self._flags):
            self.check()
        dtype = working_dtype(np.zeros((), self._dtype))
        inputs, _ = read_new_rows(self.learner, self._schema, dtype, X, offset, self._offset_shape, "")
        with computing_in(dtype, Device.holding(X)):
            learner, model = cast((self.learner, self.model), dtype)
            outputs = _outputs(learner, model, inputs)
            xp = namespace(self.ok, outputs)
            return jax.tree.map(lambda leaf: xp.where(self.ok, leaf, np.nan), outputs)

    def predict(self, X: Any, *, offset: Any = None) -> PyTree:
        """For each row, the predicted value, or a classifier's label as it was given in `y`."""
        outputs = self.outputs(X, offset=offset)
        learner = self.learner
        if learner.classes is None:
            return outputs
        codes: Any = None
        if learner.output == "value":
            codes = outputs.astype(np.int32)
        elif isinstance(learner, HostLearner):
            codes = learner.predict_codes(self.model, learner.read_table(self._schema.select(X, "X")))
        if codes is None:
            codes = evaluate(functools.partial(_read_each, _predicted_class, learner.output), outputs)
        return namespace(codes).asarray(learner.classes)[codes]

    def predict_proba(self, X: Any, *, offset: Any = None) -> Array:
        """For each row, a probability for each of `learner.classes`, in that order."""
        if (output := self.learner.output) not in ("logits", "probabilities"):
            raise TypeError(
                f"{self.learner.printed_name} predicts a {output}, which is no probability. Read it with "
                "outputs(X), or use a learner such as Logistic."
            )
        return evaluate(functools.partial(_read_each, probabilities, output), self.outputs(X, offset=offset))


@entry_point
def fit(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    dtype: Any = None,
) -> Fitted:
    """Fit a learner to all rows, with data and labels as people hold them.

    `groups` reach a learner that asks for them, such as `Tuned`, which then leaves them out to tune.
    `weights` and `offset` are as for `stability`.

    >>> js.fit(js.RidgeClassifier(), [0, 1, 4, 5], ["low", "low", "high", "high"]).predict([0.5, 6]).tolist()
    ['low', 'high']
    """
    problem = prepare(
        learner,
        X,
        y,
        groups=groups,
        weights=weights,
        offset=offset,
        classes=classes,
        dtype=dtype,
        fewest=1,
        by_row=True,
    )
    current_call().open(problem)
    operands = (problem.learner, problem.X, problem.y, problem.metadata)
    model, flags = interruptibly(_fit(*operands))
    # Advice about refits says nothing of one fit.
    flags = without_harmless_blur(problem.flags.without((LONE_CLASS, DUPLICATES)), *operands) | flags
    return Fitted(
        problem.learner,
        model,
        problem.dtype.name,
        *problem.schema,
        _offset_shape=problem.offset_shape,
        _flags=flags,
    )
