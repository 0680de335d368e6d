"""Environments and rewards that were written for other projects."""
