"""Environments: data files, stock rewards, users' code and built-in tasks."""
