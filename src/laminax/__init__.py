"""Deep learning from layer combinators, on JAX."""
