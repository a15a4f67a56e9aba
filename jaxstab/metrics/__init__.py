"""The figures that people publish, for `js.evaluate` and for `metric=` in `js.compare` and `js.select`.

Each also has a name, such as "roc_auc". Any loss serves as a metric too.
"""

from jaxstab.metrics._classes import (
    AUC,
    F1,
    MCC,
    NPV,
    Accuracy,
    BalancedAccuracy,
    CalibrationIntercept,
    CalibrationSlope,
    Concordance,
    Precision,
    Recall,
    Specificity,
)
from jaxstab.metrics._means import R2, RMSE, Metric, OfMeans, Skill

__all__ = [
    "AUC",
    "F1",
    "MCC",
    "NPV",
    "R2",
    "RMSE",
    "Accuracy",
    "BalancedAccuracy",
    "CalibrationIntercept",
    "CalibrationSlope",
    "Concordance",
    "Metric",
    "OfMeans",
    "Precision",
    "Recall",
    "Skill",
    "Specificity",
]
