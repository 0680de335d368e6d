"""Processes that run environment code, so that a hang or a crash costs one episode."""
