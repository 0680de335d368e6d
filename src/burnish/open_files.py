"""The usual limit on open files is too low for many connections or sandboxes."""

import resource
from contextlib import suppress

_WANTED = 10_240  # the most that macOS grants


def allow_many_open_files() -> None:
    """As far as the hard limit goes."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED:
        with suppress(ValueError, OSError):
            most = _WANTED if hard == resource.RLIM_INFINITY else min(hard, _WANTED)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
