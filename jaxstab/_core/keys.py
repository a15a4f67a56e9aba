"""The random key of a result whose guarantee is a probability over that key."""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import is_concrete, is_tracing

# An integer key passes through jit as an int32.
_BITS = 31


def key_or_fresh(key: Any) -> Any:
    """The user's key, or a fresh integer. No fixed default will do: for some data it fails every time."""
    if key is None and is_tracing():
        raise ValueError(
            "The guarantee needs random draws, and inside jit, vmap or grad every call would repeat the same "
            "ones. Pass key=, a random JAX key or integer."
        )
    if key is None:
        return secrets.randbits(_BITS)
    # An integer key comes back from jit as an array.
    if is_concrete(key) and getattr(key, "shape", None) == () and jnp.issubdtype(key.dtype, np.integer):
        return int(key)
    return key


def storable(key: Any) -> Any:
    """A key as plain numbers, which `key=` takes too."""
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(key)
    return key


def is_too_wide_to_trace(key: Any) -> bool:
    """Such a key is static in a result. Any other is a leaf, so that results with different keys stack."""
    return isinstance(key, int) and key.bit_length() > _BITS
