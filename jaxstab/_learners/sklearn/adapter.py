"""Any scikit-learn estimator as a learner, refitted on the host."""

import dataclasses
import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Kind
from jaxstab._core.pytree import PyTree, evolve, field, plain_values
from jaxstab._data.survival import Survival
from jaxstab._learners.sklearn import estimators
from jaxstab._runtime.precision import HostData
from jaxstab.losses import Loss, ZeroOne

_METHODS = {"probabilities": "predict_proba", "margin": "decision_function", "logits": "decision_function"}
_TO_ENCODE = (
    "It needs numbers, so put it in a scikit-learn pipeline, after make_column_transformer("
    '(OneHotEncoder(handle_unknown="ignore"), text_columns), remainder="passthrough").'
)
# Starting worker processes pays only if the leave-one-out pass alone would take about this long.
_SECONDS_FOR_WORKERS = 1.0


@dataclasses.dataclass(frozen=True)
class SklearnModel:
    """A fitted scikit-learn `estimator`, and whether its fit passed without a ConvergenceWarning."""

    estimator: Any
    converged: bool
    # It predicts a survival time, whose negative is the risk.
    is_reversed: bool = False
    # The mean risk of its rows. A ranking fixes no level, which would move with the outcomes left out.
    level: float = 0.0


class SklearnLearner(HostLearner):
    """What `from_sklearn` returns."""

    estimator: Any = field(static=True)
    output: str = field(default="value", kw_only=True)  # type: ignore[misc]
    n_jobs: int | None = field(default=None, kw_only=True)
    accept_unconverged: bool = field(default=False, kw_only=True, repr=False)
    fitted_on_other_rows: bool = field(default=False, kw_only=True, repr=False)
    # As given to `from_sklearn`, for the estimators that a grid makes.
    _asked_output: str | None = field(default=None, kw_only=True, repr=False)
    _seed: int = field(default=0, kw_only=True, repr=False)
    # Whether scores give way where the estimator's own `predict` chooses another class.
    _follows_predict: bool = field(default=False, kw_only=True, repr=False)

    fit_metadata = ("targets", "groups", "weights")
    bad_fit = Kind(
        "not-converged",
        "The fit to all rows gave a ConvergenceWarning",
        "Where scikit-learn only warned, allow more iterations or pass from_sklearn accept_unconverged=True.",
    )

    def __post_init__(self) -> None:
        for part in estimators.parts(self.estimator):
            may_leak = estimators.keeps_a_fit(part) and not self.fitted_on_other_rows
            if may_leak or estimators.lost_its_fit(part):
                raise ValueError(
                    f"{self.printed_name} relies on an earlier fit, in {part!r}. No refit would change that "
                    "fit, so if it saw any of these rows the estimate would be too low. Pass that part "
                    "unfitted, without FrozenEstimator or prefit. If it saw none of them, hold it in a "
                    "FrozenEstimator and pass from_sklearn fitted_on_other_rows=True."
                )

    @property
    def printed_name(self) -> str:
        return estimators.name_of(self.estimator)

    @property
    def takes_survival(self) -> bool:  # type: ignore[override]
        bases = (cls for part in estimators.parts(self.estimator) for cls in type(part).__mro__)
        return any(cls.__name__ == "SurvivalAnalysisMixin" for cls in bases)

    def at_grid_point(self, point: Mapping[str, Any]) -> "SklearnLearner":
        """Names that are no field of this learner are the estimator's, as in its `set_params`."""
        if not point:
            return self
        own = {name: value for name, value in point.items() if name in self._field_names}
        theirs = {name.removeprefix("estimator."): point[name] for name in point if name not in own}
        estimator = estimators.seeded(own.pop("estimator", self.estimator), self._seed, theirs)
        output = _output_of(estimator, own.pop("output", self._asked_output))
        return self.replace(estimator=estimator, output=output, **own)

    def for_targets(self, y: Any) -> "SklearnLearner":
        self.__post_init__()  # a stored learner was not checked when it was opened
        if self.output == "value" or not _has_several_columns(y):
            return self
        if self._asked_output is not None:
            raise ValueError(
                f"y has several columns, for which only the labels that {self.printed_name} predicts are "
                f"offered, not output={self._asked_output!r}. Leave output= out, or pass one column."
            )
        return evolve(self, output="value")

    def for_loss(self, loss: Loss | None) -> "SklearnLearner":
        return evolve(self, _follows_predict=isinstance(loss, ZeroOne))

    def read_table(self, table: Any) -> Any:
        if hasattr(table, "tocsr"):
            return table.tocsr()
        if isinstance(table, jax.Array):
            table = np.asarray(table)
        # A vector of numbers is one feature; one of texts or dicts is what a vectoriser takes.
        is_vector = len(HostData(table).shape) == 1
        if is_vector and all(isinstance(value, numbers.Real | np.bool_) for value in table):
            return np.asarray(table)[:, None]
        return table

    def take_rows(self, table: Any, rows: np.ndarray) -> Any:
        from sklearn.utils import _safe_indexing

        return _safe_indexing(table.tocsr() if hasattr(table, "tocsr") else table, rows)

    def split_table(self, table: Any, kept: np.ndarray, at: np.ndarray) -> tuple[Any, Any]:
        return super().split_table(self._kept_columns(table, kept, HostData(table).shape[0]), kept, at)

    def new_table(self, points: Any, kept: np.ndarray, n: int) -> Any:
        return self._kept_columns(super().new_table(points, kept, n), kept, n)

    def _kept_columns(self, table: Any, kept: np.ndarray, n: int) -> Any:
        """A precomputed kernel loses the columns of the rows left out. Any other table stays whole."""
        from sklearn.utils import _safe_indexing, get_tags

        if not get_tags(self.estimator).input_tags.pairwise:
            return table
        table = table if hasattr(table, "shape") else np.asarray(table)
        if table.shape[1:] != (n,):
            raise ValueError(
                f"{self.printed_name} takes a precomputed kernel or distances, so X and any new points need "
                f"a column for each of the {n} rows; got shape {table.shape}."
            )
        return _safe_indexing(table, kept, axis=1)

    def _targets(self, y: PyTree, given: Any) -> Any:
        """y as the user passed it, unless it is in a form that only this library reads."""
        from sklearn.utils import get_tags

        if isinstance(y, Survival):
            return np.array(list(zip(y.event, y.time, strict=True)), [("event", bool), ("time", float)])
        if self.output == "value" and self.classes is not None:
            return y  # what it predicts must be codes too
        if given is not None and _is_readable(given):
            given = np.asarray(given) if isinstance(given, jax.Array) else given
            is_column = isinstance(given, np.ndarray) and given.shape[1:] == (1,)
            if is_column and get_tags(estimators.last_step(self.estimator)).target_tags.single_output:
                return given[:, 0]
            return given
        # The estimator sees the user's labels, which its class_weight may name.
        return y if self.output == "value" else np.asarray(self.classes)[y]

    def fit(
        self, X: Any, y: PyTree, *, targets: Any = None, groups: Any = None, weights: Any = None
    ) -> SklearnModel:
        from sklearn.exceptions import ConvergenceWarning

        from jaxstab._learners.sklearn import routing

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            try:
                estimator = routing.fitted(self.estimator, X, self._targets(y, targets), groups, weights)
            except ValueError as error:
                if found := re.search("could not convert string.*|arrays of bytes/strings", str(error)):
                    raise ValueError(f"{self.printed_name} got text ({found[0]}). {_TO_ENCODE}") from error
                raise
        others = [warning for warning in caught if not issubclass(warning.category, ConvergenceWarning)]
        for warning in caught if self.accept_unconverged else others:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
        is_reversed = isinstance(y, Survival) and estimators.predicts_time(estimator)
        level = np.mean(estimator.predict(X)) if isinstance(y, Survival) and not is_reversed else 0.0
        return SklearnModel(estimator, len(others) == len(caught), is_reversed, level)

    def converged(self, model: SklearnModel) -> bool:
        return model.converged or self.accept_unconverged

    def _codes(self, labels: Any) -> np.ndarray:
        code_of = {label: code for code, label in enumerate(self.classes)}
        try:
            return np.array([code_of[label] for label in plain_values(np.ravel(labels))], np.int32)
        except KeyError as label:
            message = f"{self.printed_name} predicts the class {label}. List it in classes=."
            raise ValueError(message) from None

    def predict_codes(self, model: SklearnModel, table: Any) -> np.ndarray:
        return self._codes(model.estimator.predict(table))

    def predict(self, model: SklearnModel, x: Any) -> np.ndarray:
        estimator = model.estimator
        if self.output == "value":
            values = estimator.predict(x)
            values = np.asarray(values.toarray() if hasattr(values, "toarray") else values, float)
            values = -values if model.is_reversed else values - model.level
            return values[:, 0] if values.shape[1:] == (1,) else values
        if not hasattr(estimator, _METHODS[self.output]):
            return np.eye(len(self.classes))[self.predict_codes(model, x)]
        scores = self._scores(estimator, x)
        if not self._follows_predict:
            return scores
        codes = self.predict_codes(model, x)
        # Compared in float32, so that no later rounding can tie two classes.
        rounded = scores.astype(np.float32)
        if scores.ndim == 1:
            return np.where(((rounded > 0) == codes) | np.isnan(scores), scores, 2.0 * codes - 1)
        leads = (rounded >= rounded[np.arange(len(codes)), codes, None]).sum(axis=1) == 1
        votes = np.eye(len(self.classes))[codes]
        return np.where((leads | np.isnan(scores).any(axis=1))[:, None], scores, votes)

    def _scores(self, estimator: Any, table: Any) -> np.ndarray:
        """A column for each class of the full data, or one margin for the second of two."""
        seen = self._codes(estimator.classes_)
        count = len(self.classes)
        found = np.asarray(getattr(estimator, _METHODS[self.output])(table), float)
        if self.output == "probabilities":
            scores = np.zeros((len(found), count))
            scores[:, seen] = found
            return scores
        if len(seen) == 1:
            found = np.ones((len(found), 1))
        elif found.ndim == 1:
            found = np.stack([-found, found], axis=1) / (2 if self.output == "logits" else 1)
        elif count > 2 and _scores_pairs(estimator):
            raise ValueError("Scores for pairs of classes are no margins. Set decision_function_shape='ovr'.")
        # A class that this fit never saw has no probability, and a margin below all others.
        lowest = np.minimum(found.min(axis=1, keepdims=True), 0) - 1
        scores = np.repeat(lowest - (1e3 if self.output == "logits" else 0), count, axis=1)
        scores[:, seen] = found
        if count > 2:
            return scores
        return (scores[:, 1] - scores[:, 0]) / (1 if self.output == "logits" else 2)

    def map_refits(self, refit: Callable[[list], list], tasks: list, pass_seconds: float) -> Iterable:
        from sklearn.utils.parallel import Parallel, delayed

        workers = self.n_jobs or (-1 if pass_seconds > _SECONDS_FOR_WORKERS else 1)
        # Processes, since threads would see each other's warnings.
        parallel = Parallel(workers, backend="loky", return_as="generator")
        return (result for part in parallel(delayed(refit)([task]) for task in tasks) for result in part)


def _scores_pairs(estimator: Any) -> bool:
    parts = estimators.parts(getattr(estimator, "best_estimator_", estimator))
    return any(getattr(part, "decision_function_shape", None) == "ovo" for part in parts)


def _has_several_columns(y: Any) -> bool:
    try:
        shape = y.shape if hasattr(y, "shape") else np.shape(y)
    except ValueError:  # the reader has words for rows of unequal length
        return False
    return len(shape) == 2 and shape[1] > 1


def _is_readable(y: Any) -> bool:
    # scikit-learn reads neither NumPy's StringDType, nor numbers in an array of objects as labels.
    if hasattr(y, "tocsr") or (hasattr(y, "columns") and _has_several_columns(y)):
        return True
    values = np.asarray(y)
    if values.dtype == object:
        return any(isinstance(value, str) for value in values.flat)
    return values.dtype.kind != "T"


def _output_of(estimator: Any, asked: str | None) -> str:
    from sklearn.base import is_classifier

    offered = ["value"]
    if is_classifier(estimator):
        offered = [name for name, method in _METHODS.items() if hasattr(estimator, method)]
    offered = offered or ["probabilities"]
    if asked is not None and asked not in offered:
        raise ValueError(f"{type(estimator).__name__} offers the outputs {offered}; got output={asked!r}.")
    return asked or offered[0]


def from_sklearn(
    estimator: Any,
    *,
    output: str | None = None,
    n_jobs: int | None = None,
    seed: int = 0,
    accept_unconverged: bool = False,
    fitted_on_other_rows: bool = False,
) -> SklearnLearner:
    """A learner that refits a scikit-learn estimator or pipeline on the host: no jit, vmap or gradients.

    X and y reach the estimator as you pass them, so X may hold text or NaN, or be a precomputed kernel.
    `groups=` and `weights=` reach every part that takes them, and whatever predicts must take the weights.
    `pairs="auto"` samples 16 pairs a row. A refit that raises or gives a ConvergenceWarning is flagged.

    Args:
        estimator: it is cloned, never changed.
        output: by default "value" for a regressor; for a classifier "probabilities" from `predict_proba`,
            else "margin" from `decision_function`, else probabilities of 0 and 1 from `predict`. "logits"
            reads `decision_function` as log-odds. The 0-1 loss always scores the estimator's own `predict`.
        n_jobs: worker processes, as in joblib. By default all cores, unless the fits are very quick.
        seed: the value for every `random_state` left unset.
        accept_unconverged: use a fit that gave a ConvergenceWarning as it stands, and flag nothing.
        fitted_on_other_rows: states that no `FrozenEstimator` within has seen these rows. Else it is refused.

    >>> from sklearn.linear_model import Ridge
    >>> js.leave_one_out(js.from_sklearn(Ridge()), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).round(3)
    array([2.25 , 1.974, 3.25 , 3.205, 5.042])
    """
    try:
        import sklearn  # noqa: F401
    except ImportError as error:
        raise ImportError('from_sklearn needs scikit-learn: pip install "jaxstab[sklearn]".') from error
    if isinstance(estimator, type):
        raise TypeError(f"Pass an instance: from_sklearn({estimator.__name__}()).")
    if hasattr(estimator, "get_params"):
        estimator = estimators.seeded(estimator, seed, {})
    if not all(hasattr(estimator, name) for name in ("get_params", "fit", "predict")):
        raise TypeError(
            f"from_sklearn needs an estimator with get_params, fit and predict; got {estimator!r}."
        )
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be a count of processes, or -1 for all cores; got {n_jobs!r}.")
    return SklearnLearner(
        estimator,
        output=_output_of(estimator, output),
        n_jobs=n_jobs,
        accept_unconverged=accept_unconverged,
        fitted_on_other_rows=fitted_on_other_rows,
        _asked_output=output,
        _seed=seed,
    )
