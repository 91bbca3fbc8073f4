"""Layers whose inputs follow from their outputs, so that training need not keep them."""
