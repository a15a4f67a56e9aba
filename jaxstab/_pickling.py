"""The names under which pickles find the library's classes, whatever file holds them."""

import importlib
import sys
from types import ModuleType

# For each module, the modules that pickles of earlier releases name for its classes.
_MOVED = {
    "_contracts.inputs": ("_contracts.table",),
    "_contracts.learner": ("_learner",),
    "_core.flags": ("_flags", "_core.wording"),
    "_core.pytree": ("_pytree",),
    "_learners.base": ("_learners.linear_model",),
    "_learners.descent": ("_learners.networks.gradient",),
    "_learners.kernel_ridge": ("_learners.linear.kernel_ridge",),
    "_learners.mlp": ("_learners.gradient", "_learners.networks.mlp"),
    "_learners.neighbours": ("_learners.neighbours.learners",),
    "_learners.pipeline": ("_learners.transforms.pipeline",),
    "_learners.preprocessing": (
        "_learners.transforms.impute",
        "_learners.transforms.one_hot",
        "_learners.transforms.standardize",
    ),
    "_learners.reduction": ("_learners.transforms.pca",),
    "_learners.ridge": ("_learners.linear.ridge",),
    "_learners.sklearn.adapter": ("_sklearn",),
    "_learners.svm": ("_learners.svm.learner",),
    "_new_rows.fit": ("_fit",),
    "_risk.assess": ("_assess",),
    "_runtime.precision": ("_precision",),
    "_tuning.grid": ("_workflows.tuning.grid",),
    "_tuning.tuned": ("_tuned", "_workflows.tuning.tuned", "_workflows.tuning.on_host"),
    "bounds._constants": ("bounds._premises", "bounds._proxy"),
    "bounds.kutin_niyogi": ("bounds._kn_bounds",),
}


def name_for_pickles(*spaces: ModuleType) -> None:
    """Name each public class after the first of `spaces` that exports it, and answer to the old names."""
    for space in spaces:
        for member in (getattr(space, name) for name in space.__all__):
            if isinstance(member, type) and "._" in member.__module__:
                member.__module__ = space.__name__
    for module, old_names in _MOVED.items():
        for name in old_names:
            sys.modules[f"jaxstab.{name}"] = importlib.import_module(f"jaxstab.{module}")
