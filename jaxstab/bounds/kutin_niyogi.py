"""Bounds on the true risk minus the training error, from almost-everywhere stability.

Kutin and Niyogi, "Almost-everywhere algorithmic stability and generalization error" (2002). A bound takes a
`Stable`, the result of `js.simulate` or `js.stability_curves`, or `js.Constants` with uniform stability.

>>> stable = Stable(10_000, "training", beta=1e-4, failure=1e-12, range=(0, 1), estimate=0.1)
>>> print(f"{CV()(stable, delta=0.05).upper:.4f}")
0.1233
"""

from jaxstab.bounds._kn_bounds import (
    CV,
    Deviation,
    Explicit,
    McDiarmid,
    Theorem29,
    Theorem32,
    Theorem44,
    Theorem45,
    Theorem46,
)
from jaxstab.bounds._kn_constants import DifferenceBounded, Stable, StableCurve, constants

__all__ = [
    "CV",
    "Deviation",
    "DifferenceBounded",
    "Explicit",
    "McDiarmid",
    "Stable",
    "StableCurve",
    "Theorem29",
    "Theorem32",
    "Theorem44",
    "Theorem45",
    "Theorem46",
    "constants",
]
