"""The figures that people publish, for `js.evaluate` and for `metric=` in `js.compare` and `js.select`.

Each also has a name, such as "roc_auc". Any loss serves as a metric too.
"""

from jaxstab.metrics._confusion import (
    F1,
    MCC,
    NPV,
    Accuracy,
    BalancedAccuracy,
    Precision,
    Recall,
    Specificity,
)
from jaxstab.metrics._means import R2, RMSE, Metric, OfMeans, Skill
from jaxstab.metrics._probabilities import CalibrationIntercept, CalibrationSlope, NetBenefit
from jaxstab.metrics._ranking import AUC, AveragePrecision, Concordance

__all__ = [
    "AUC",
    "F1",
    "MCC",
    "NPV",
    "R2",
    "RMSE",
    "Accuracy",
    "AveragePrecision",
    "BalancedAccuracy",
    "CalibrationIntercept",
    "CalibrationSlope",
    "Concordance",
    "Metric",
    "NetBenefit",
    "OfMeans",
    "Precision",
    "Recall",
    "Skill",
    "Specificity",
]
