"""What a sandbox needs of this machine, and which of its folders it sees."""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from burnish.envs.sandboxes.bubblewrap.seccomp import ARCHITECTURES
from burnish.errors import InputError

OLDEST_BUBBLEWRAP, OLDEST_KERNEL = (0, 8), (5, 14)
NOBODY = 65534
SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# What those programs need of /etc, or would load code from. The rest of it may hold secrets.
SYSTEM_SETTINGS = (
    *("alternatives", "ld.so.cache", "ssl/certs", "pki/ca-trust", "os-release"),
    *("mime.types", "protocols", "services", "java*", "maven/m2.conf", "perl", "python3*"),
)
PRIVATE_FOLDER = "/usr/src"  # where containers keep their project
INSTALL = (
    "Install it with `apt install bubblewrap`, `dnf install bubblewrap` or, without root, "
    "`conda install -c conda-forge bubblewrap`. Or choose another sandbox: docker, podman or modal."
)
_UTIL_LINUX = ("nsenter", "prlimit", "setpriv", "mount")


@dataclass(frozen=True)
class Machine:
    bwrap: str
    nsenter: str
    user: int | None  # that commands run as, where it is not our own

    @staticmethod
    def find() -> "Machine":
        return _find(os.environ.get("PATH", os.defpath))


def is_visible(path: Path) -> bool:
    """Whether every sandbox can read it."""
    real = path.resolve()
    inside = any(real.is_relative_to(folder) for folder in SYSTEM_FOLDERS)
    return inside and not real.is_relative_to(PRIVATE_FOLDER)


@cache
def _find(path: str) -> Machine:
    if platform.system() != "Linux" or platform.machine() not in ARCHITECTURES:
        raise InputError(
            "bubblewrap, the default sandbox, needs Linux on x86-64 or 64-bit Arm.",
            mend="Choose another sandbox: docker, podman or modal.",
        )
    if not (bwrap := shutil.which("bwrap", path=path)):
        cause = "A model's commands run only in a sandbox, and bubblewrap is not installed."
        raise InputError(cause, mend=INSTALL)
    said = subprocess.run([bwrap, "--version"], capture_output=True, text=True).stdout
    if _version(said) < OLDEST_BUBBLEWRAP:
        raise InputError(f"{bwrap} is older than bubblewrap 0.8.", mend=INSTALL)
    if _version(platform.release()) < OLDEST_KERNEL:
        raise InputError(
            "Before Linux 5.14, bubblewrap cannot limit a sandbox's processes.",
            mend="Choose another sandbox: docker, podman or modal.",
        )
    found = {name: shutil.which(name, path="/usr/bin:/bin") for name in _UTIL_LINUX}
    if missing := [name for name, place in found.items() if not place]:
        raise InputError(f"The sandbox needs {', '.join(missing)}.", mend="Install util-linux.")
    return Machine(bwrap, str(found["nsenter"]), NOBODY if _can_become_nobody() else None)


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _can_become_nobody() -> bool:
    """Even with no capabilities, root could set the host's sysctls, and has no process limit."""
    ranges = (
        map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines()
    )
    return os.geteuid() == 0 and any(first <= NOBODY < first + count for first, _, count in ranges)
