"""Tells one machine's processor from another's, for what is cached about it."""

import platform
from contextlib import suppress
from pathlib import Path


def processor_name() -> str:
    with suppress(OSError):
        # Virtual machines give many processors one name, so the instruction sets count too.
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        return " ".join(line for line in lines if line.startswith(("model", "flags", "Features")))
    return f"{platform.machine()} {platform.processor()}"
