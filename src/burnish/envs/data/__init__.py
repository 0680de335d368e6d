"""Data files, as tasks."""
