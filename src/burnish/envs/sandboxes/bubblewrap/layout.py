"""The two bubblewraps of a sandbox.

The outer one lasts, and runs only Burnish's code. It has the network, the process ids, and a root
that is an overlay of the image on a tmpfs of limited size, which bubblewrap cannot mount itself.
Commands run in an inner one, which sees only that root and has no rights over the outer.
"""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from burnish.envs.sandboxes.bubblewrap.machine import (
    PRIVATE_FOLDER,
    SYSTEM_FOLDERS,
    SYSTEM_SETTINGS,
    Machine,
)
from burnish.envs.sandboxes.bubblewrap.shell_server import ORDERS, SCRIPT
from burnish.envs.sandboxes.held import HOLDER
from burnish.envs.sandboxes.protocol import Recipe

TOOLS = "/.burnish"  # in the image
PRELOAD = "/etc/ld.so.preload"  # kept empty, or a command could put its code into all later ones
LOCAL, RESOLVER = "/usr/local", "/etc/resolv.conf"
# In the outer one: the image, all the sandbox's files, and those with the host's folders on top.
IMAGE, FILES, ROOT, EXPORT = "/image", "/files", "/root", "/export"
_FILES_PER_MB = 256  # an empty file takes memory too


@cache
def shared_with_host() -> list[str]:
    settings = (path for pattern in SYSTEM_SETTINGS for path in sorted(Path("/etc").glob(pattern)))
    return [str(path) for path in (*map(Path, SYSTEM_FOLDERS), *settings) if path.exists()]


def outer(
    machine: Machine, recipe: Recipe, layer: Path, export: Path | None, table: int
) -> Iterator[str]:
    """`table` is a file with `mounts`. The build's result goes to `export`."""
    yield from ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts")
    yield from ("--unshare-cgroup-try", "--hostname", "sandbox", "--cap-add", "ALL")
    # With --die-with-parent, a kill during the start would leave its child waiting for ever.
    yield from ("--as-pid-1", "--new-session")
    yield from ("--ro-bind", RESOLVER, RESOLVER) if _resolves(recipe) else ()
    yield from () if recipe.network else ("--unshare-net",)
    for path in shared_with_host():
        yield from ("--ro-bind", path, path)
    yield from ("--ro-bind", machine.bwrap, "/bwrap", "--ro-bind", str(layer), IMAGE)
    yield from ("--bind", str(export), EXPORT) if export else ()
    yield from ("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev")
    for folder in ("/store", "/tmp", "/run", ORDERS, FILES, ROOT):
        yield from ("--dir", folder)
    yield from ("--chmod", "755", "/etc", "--file", str(table), "/etc/fstab", "--chdir", "/")
    size = f"size={recipe.disk_mb}m,nr_inodes={_FILES_PER_MB * (recipe.disk_mb + 1)}"
    owner = machine.user or 0
    setup = (
        f"mount -n -t tmpfs -o {size},mode=755,nosuid,nodev store /store && "
        f"install -d -o {owner} -g {owner} /store/upper /store/work /store/shm && "
        "mount -n -a || exit"
    )
    yield from ("--setenv", "PATH", "/usr/bin:/bin", "setpriv", "--pdeathsig", "KILL")
    yield from ("/bin/bash", "-c", setup + HOLDER)


def mounts(recipe: Recipe, own_local: bool, building: bool) -> str:
    """The host's programs and libraries are read-only, so tests can trust them."""
    layers = f"lowerdir={IMAGE},upperdir=/store/upper,workdir=/store/work,userxattr"
    binds = [(FILES, ""), *((path, path) for path in shared_with_host())]
    binds += [(IMAGE + path, path) for path in (TOOLS, PRELOAD)]
    if Path(PRIVATE_FOLDER).is_dir():
        binds.append((FILES + PRIVATE_FOLDER, PRIVATE_FOLDER))
    if own_local:
        binds.append(((FILES if building else IMAGE) + LOCAL, LOCAL))
    if _resolves(recipe):
        binds.append((RESOLVER, RESOLVER))
    binds += [("/proc", "/proc"), ("/dev", "/dev"), ("/store/shm", "/dev/shm")]
    lines = [
        f"overlay {FILES} overlay {layers},nosuid,nodev",
        *(f"{source} {ROOT}{target} none rbind" for source, target in binds),
        f"/proc/sys {ROOT}/proc/sys none rbind,ro,nosuid,nodev,noexec",
        f"{ORDERS} {ROOT}{ORDERS} none bind,ro,nosuid,nodev",
    ]
    return "".join(f"{line}\n" for line in lines)


def entry(machine: Machine, holder: Path, network: bool, as_owner: bool = False) -> Iterator[str]:
    """Enters the outer one. `holder` is its first process's folder in /proc."""
    yield machine.nsenter
    spaces = {"user": "user", "mount": "mnt", "pid": "pid", "ipc": "ipc", "uts": "uts"}
    for option, name in (spaces | ({} if network else {"net": "net"})).items():
        yield f"--{option}={holder}/ns/{name}"
    if machine.user and not as_owner:
        yield from (f"--setuid={machine.user}", f"--setgid={machine.user}")
    else:
        yield "--preserve-credentials"


def inner(seccomp: int) -> Iterator[str]:
    yield from ("/bwrap", "--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0")
    # These reach only files of the sandbox's own user, and let it treat them as root would.
    yield from ("--cap-drop", "ALL", "--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER")
    yield from ("--seccomp", str(seccomp), "--new-session", "--clearenv")
    yield from ("--dev-bind", ROOT, "/", "--chdir", "/", "/bin/bash", "--norc", "-c", SCRIPT)


def _resolves(recipe: Recipe) -> bool:
    return recipe.network and Path(RESOLVER).exists()
