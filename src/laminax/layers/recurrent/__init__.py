"""Layers that carry a state from each position of a sequence to the next."""
