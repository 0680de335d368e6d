"""Environments of the verifiers library: its classic ones, and the tasksets of its v1."""
