"""Fetches one commit of a repository into the cache, with the user's own git and its set-up."""

import hashlib
import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from burnish.caching import cache_folder
from burnish.envs.git_address import GitAddress
from burnish.errors import InputError, shorten, suggest

CONNECT_SECONDS, FETCH_SECONDS = 60, 900

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,64}")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
# Set while a git hook runs. They would point our commands at the user's own repository.
_REPOSITORY_VARIABLES = {
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_WORK_TREE",
}
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}


class _Refused(InputError):
    """git ran, and failed."""


def snapshot(address: GitAddress, commit: str | None = None) -> tuple[Path, str]:
    """(a folder with the commit's files, the commit). A known commit in the cache needs no git."""
    if commit is not None and not _COMMIT.fullmatch(commit):
        raise InputError(
            f"The run is pinned to {shorten(commit)!r}, which is not a commit.",
            key="environment.id",
            mend="Start a new run, with --name.",
        )
    commit = commit or (address.ref if _COMMIT.fullmatch(address.ref) else None)
    shelf = _shelf(address)
    try:
        if commit is None or not (shelf / commit).is_dir():
            shelf.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=shelf, prefix="partial-") as scratch:
                commit = _Download(address.url, Path(scratch)).into(shelf, commit, address.ref)
    except OSError as error:
        raise InputError(
            f"Cannot keep the repository in {shelf}: {error.strerror}.",
            key="environment.id",
            mend="Free some space there, or set XDG_CACHE_HOME to another folder.",
        ) from None
    return shelf / commit, commit


def place_in(root: Path, address: GitAddress) -> Path:
    """What the address names in its snapshot, once no link from there is seen to lead outside."""
    target = root / address.path
    waiting, seen = [target, *([target.parent] if target.suffix == ".py" else [])], set()
    while waiting:
        path = waiting.pop()
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(root.resolve()):
            raise InputError(
                f"{path.relative_to(root)} is a link that leaves the repository.",
                key="environment.id",
                mend="Commit the file itself, or name a folder that has no such link.",
            )
        if real not in seen and os.path.isdir(real):  # noqa: PTH112 (no error for a long name)
            seen.add(real)
            waiting += path.iterdir()
    if not os.path.exists(target):  # noqa: PTH110
        hint = suggest(target.name, (entry.name for entry in target.parent.glob("*")))
        raise InputError(
            f"{address.url} has no {shorten(address.path)!r} at commit {root.name[:12]}.",
            key="environment.id",
            mend=hint if hint.startswith("Did") else "Check the path, and that it was pushed.",
        )
    return target


def _shelf(address: GitAddress) -> Path:
    return cache_folder("sources") / hashlib.sha256(address.url.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class _Download:
    """Works in a scratch folder. Only the files leave it: no history and no git settings."""

    url: str
    scratch: Path

    def into(self, shelf: Path, commit: str | None, ref: str) -> str:
        wanted = commit or self._look_up(ref)
        if (shelf / wanted).is_dir():
            return wanted
        commit = self._fetch(wanted)
        files = self.scratch / "files"
        files.mkdir()
        # Unlike checkout, these run no hooks. Line ends must be the same on every machine.
        self._git("read-tree", commit)
        self._git("-c", "core.autocrlf=false", "--work-tree=files", "checkout-index", "--all")
        try:
            files.rename(shelf / commit)
        except OSError:
            if not (shelf / commit).is_dir():  # or else another process was quicker
                raise
        return commit

    def _look_up(self, ref: str) -> str:
        """The commit that a ref names now, or the ref itself if it is the start of one."""
        listing = self._git("ls-remote", "--", self.url, seconds=CONNECT_SECONDS)
        refs = {line.split()[-1]: line.split()[0] for line in listing.splitlines() if line}
        for name in (ref, f"refs/{ref}", f"refs/tags/{ref}", f"refs/heads/{ref}"):
            if name in refs:
                return refs.get(name + "^{}", refs[name])  # an annotated tag is not its commit
        if _SHORT_COMMIT.fullmatch(ref.lower()):
            return ref.lower()
        names = re.findall(r"refs/(?:heads|tags)/([^\s^]+)$", listing, re.MULTILINE)
        raise InputError(
            f"{self.url} has no branch or tag {shorten(ref)!r}.",
            key="environment.id",
            mend=shorten(suggest(ref, names), 200) if names else "Push a commit to it.",
        )

    def _fetch(self, wanted: str) -> str:
        hashing = "sha256" if len(wanted) == 64 else "sha1"
        self._git("init", "--bare", "--template=", f"--object-format={hashing}")
        self._git("remote", "add", "--", "origin", self.url)  # Git LFS finds its server by it
        try:
            self._git("fetch", "--depth=1", "--no-tags", "origin", wanted)
        except _Refused:  # a shortened commit, or a server that only hands out whole branches
            self._git("fetch", "--tags", "origin")
        try:
            return self._git("rev-parse", "--verify", wanted + "^{commit}").strip()
        except _Refused:
            raise InputError(
                f"{self.url} has no commit {wanted}.",
                key="environment.id",
                mend="Push it, or restore it if the history was rewritten.",
            ) from None

    def _git(self, *arguments: str, seconds: float = FETCH_SECONDS) -> str:
        inherited = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
        try:
            process = subprocess.Popen(
                ["git", "--git-dir=git", "-c", "gc.auto=0", *arguments],
                cwd=self.scratch,
                env=inherited | _NO_PROMPTS,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
                start_new_session=True,  # with no terminal, ssh fails instead of asking
            )
        except FileNotFoundError:
            raise InputError(
                "The environment is in a git repository, and git is not installed.",
                key="environment.id",
                mend="Install git, or download the folder and name it instead.",
            ) from None
        mend = f"Check the address, and that `git ls-remote {self.url}` works without asking you."
        with process:
            try:
                output, complaint = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                cause = f"git was still waiting for {self.url} after {seconds:g} seconds."
                raise InputError(cause, key="environment.id", mend=mend) from None
            finally:
                if process.returncode is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            said = _USER_INFO.sub("", complaint)[-1000:]  # the user's set-up may add a token
            cause = f"git could not fetch {self.url}."
            raise _Refused(cause, key="environment.id", mend=mend, detail=said)
        return output
