"""Finite-sample bounds on the true risk. Each is a pytree of its free parameters, called on constants."""

from jaxstab.bounds import kutin_niyogi, published, tools
from jaxstab.bounds._bound import Bound, optimize
from jaxstab.bounds._choice import applicable, rows_needed
from jaxstab.bounds._classical import Bernstein, BousquetElisseeff, Moment, SecondMoment
from jaxstab.bounds._constants import Constants, Inputs, Premises, Proxy
from jaxstab.bounds._efron_stein import EfronStein, RelaxedEfronStein
from jaxstab.bounds._unconstrained import Unconstrained

__all__ = [
    "Bernstein",
    "Bound",
    "BousquetElisseeff",
    "Constants",
    "EfronStein",
    "Inputs",
    "Moment",
    "Premises",
    "Proxy",
    "RelaxedEfronStein",
    "SecondMoment",
    "Unconstrained",
    "applicable",
    "kutin_niyogi",
    "optimize",
    "published",
    "rows_needed",
    "tools",
]
