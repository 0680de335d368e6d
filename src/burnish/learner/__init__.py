"""Gradients over a token forest, and the optimiser."""
