"""Leave-one-out and leave-two-out refits, stability, and intervals on a fitted model's true risk."""

import sys as _sys

from jaxstab import _pickling, bounds, datasets, examples, extend, kernels, losses, metrics, plot
from jaxstab._certify.certify import (
    Certificate,
    CertifiedChoice,
    Mixture,
    certify,
    certify_best,
    certify_difference,
)
from jaxstab._check_learner import check_learner
from jaxstab._contracts.learner import Learner, Refits
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.transform import Transform
from jaxstab._core.flags import ResultError
from jaxstab._core.pytree import field
from jaxstab._data.survival import Survival
from jaxstab._data.weights import Weights
from jaxstab._learners.adaboost import AdaBoost
from jaxstab._learners.baseline import Baseline
from jaxstab._learners.cox import Cox
from jaxstab._learners.descent import GradientLearner
from jaxstab._learners.gaussian_process import GaussianProcess
from jaxstab._learners.glm import Logistic, Poisson
from jaxstab._learners.kernel_ridge import KernelRidge
from jaxstab._learners.lasso import ElasticNet, Lasso
from jaxstab._learners.m_estimator import MEstimator
from jaxstab._learners.mlp import MLP, MLPClassifier
from jaxstab._learners.neighbours import KNNClassifier, KNNRegressor
from jaxstab._learners.pipeline import Pipeline
from jaxstab._learners.pls import PLS
from jaxstab._learners.preprocessing import Impute, OneHot, Standardize
from jaxstab._learners.reduction import PCA, SelectBest
from jaxstab._learners.ridge import Ridge, RidgeClassifier
from jaxstab._learners.sklearn.adapter import from_sklearn
from jaxstab._learners.svm import SVM
from jaxstab._new_rows.fit import Fitted, fit
from jaxstab._new_rows.jackknife import PredictionInterval, PredictionSet, predict_interval, predict_set
from jaxstab._new_rows.value_rows import RowValues, value_rows
from jaxstab._results.curves import Curve
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Stability
from jaxstab._results.record import from_dict
from jaxstab._results.record import register_for_export as _register_for_export
from jaxstab._risk.assess import Assessment, TrainingPath, assess, training_path
from jaxstab._risk.diagnose import Diagnosis, diagnose
from jaxstab._risk.proved import proved_constants
from jaxstab._risk.stability import leave_one_out, leave_two_out, stability
from jaxstab._selection.compare import Comparison, compare
from jaxstab._selection.importance import Importance, importance
from jaxstab._selection.select import Selection, select
from jaxstab._simulation.curves import stability_curves
from jaxstab._simulation.result import Simulation
from jaxstab._simulation.simulate import simulate, simulate_sizes
from jaxstab._tuning.tune import Tuning, tune
from jaxstab._tuning.tuned import Tuned
from jaxstab.bounds import Constants, optimize
from jaxstab.metrics._evaluate import Evaluation, evaluate

__version__ = "0.3.0"

__all__ = [
    "MLP",
    "PCA",
    "PLS",
    "SVM",
    "AdaBoost",
    "Assessment",
    "Baseline",
    "Certificate",
    "CertifiedChoice",
    "Comparison",
    "Constants",
    "Cox",
    "Curve",
    "Diagnosis",
    "ElasticNet",
    "Evaluation",
    "Fitted",
    "GaussianProcess",
    "GradientLearner",
    "Importance",
    "Impute",
    "Interval",
    "KNNClassifier",
    "KNNRegressor",
    "KernelRidge",
    "Lasso",
    "Learner",
    "Logistic",
    "Loss",
    "MEstimator",
    "MLPClassifier",
    "Mixture",
    "OneHot",
    "Pipeline",
    "Poisson",
    "PredictionInterval",
    "PredictionSet",
    "Refits",
    "ResultError",
    "Ridge",
    "RidgeClassifier",
    "RowValues",
    "SelectBest",
    "Selection",
    "Simulation",
    "Stability",
    "Standardize",
    "Survival",
    "TrainingPath",
    "Transform",
    "Tuned",
    "Tuning",
    "Weights",
    "assess",
    "bounds",
    "certify",
    "certify_best",
    "certify_difference",
    "check_learner",
    "compare",
    "datasets",
    "diagnose",
    "evaluate",
    "examples",
    "extend",
    "field",
    "fit",
    "from_dict",
    "from_sklearn",
    "importance",
    "kernels",
    "leave_one_out",
    "leave_two_out",
    "losses",
    "metrics",
    "optimize",
    "plot",
    "predict_interval",
    "predict_set",
    "proved_constants",
    "select",
    "simulate",
    "simulate_sizes",
    "stability",
    "stability_curves",
    "training_path",
    "tune",
    "value_rows",
]

_pickling.name_for_pickles(
    _sys.modules[__name__], bounds, bounds.kutin_niyogi, losses, kernels, metrics, extend
)
_register_for_export()
