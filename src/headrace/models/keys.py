"""Random keys. They are Philox keys, because on a CPU the default kind takes twice as long to compile."""

import jax

_KIND = "philox4x32"


def from_seed(seed: int | jax.Array) -> jax.Array:
    return jax.random.key(seed, impl=_KIND)


def from_words(words: jax.Array) -> jax.Array:
    """The key that two uint32 make, as `jax.random.key_data` gives them."""
    return jax.random.wrap_key_data(words, impl=_KIND)
