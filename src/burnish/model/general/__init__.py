"""The general path: any causal model that transformers loads, run by its own code."""
