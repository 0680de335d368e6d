"""Keeps libraries from downloading and running code from the Hub when they are imported."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """They do it through the `kernels` package, and go on without it if that cannot be imported."""
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
