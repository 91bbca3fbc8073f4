"""`jax.numpy` itself, so that `import laminax.fastmath.numpy` works."""

import sys

import jax.numpy

sys.modules[__name__] = jax.numpy
