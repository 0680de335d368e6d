"""Reads an id that names a place in a git repository: `REPOSITORY[@ref][:path]`."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from burnish.errors import InputError, shorten

_HOST = r"(?:\w[\w.+-]*@)?(?:\w[\w.-]*|\[[\da-fA-F:]+\])"
_GITHUB = re.compile(r"github:(\w[\w.-]*/[\w.-]+?)(?:\.git)?/?([@:#].*)?")
_GITHUB_PAGE = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+)/(?:tree|blob)/([^/]+)/?(.*)")
_URL = re.compile(rf"((?:(?:https?|ssh|git)://{_HOST}(?::\d+)?|file://)/)(.+)")
# Without a user, only `.git` or a dotted host and a slash tell `host:path` from a file's name.
_SCP = re.compile(rf"((?=[^:/]*@|[^@]*\.git(?:$|[@:#])|[^:/]*\.[^:/]*:[^@]*/){_HOST}:)(?!//|:)(.+)")
_REPOSITORY = re.compile(r"([^:]*?\.git/?|[^@:#]+)([@:#].*)?")
_SELECTION = re.compile(r"(?:@([^:#]+))?(?:(?::|#subdirectory=)(.*))?")
_REF = re.compile(r"(?!-)[^\s~^?*\[\\]+")
_CREDENTIALS = re.compile(r"https?://[^/\s]*@|://[^/\s@]*:[^/\s]*@|://\S*\?\S*=", re.IGNORECASE)
_LIKE_AN_ADDRESS = re.compile(r"github:|git\+|.*://|[^/]*:[^/]*@|[\w.-]+@[^/]*:", re.DOTALL)


@dataclass(frozen=True)
class GitAddress:
    url: str
    ref: str = "HEAD"
    path: str = ""

    @property
    def repository_name(self) -> str:
        return re.split("[/:]", self.url.removesuffix("/").removesuffix(".git").rstrip("/"))[-1]


def has_credentials(text: str) -> bool:
    """A user name alone counts in an http URL, because that is also how tokens are written."""
    return bool(_CREDENTIALS.search(text))


def git_address(id_: str) -> GitAddress | None:
    """None for another kind of id. Errors do not repeat the id, in case it holds a secret."""
    if has_credentials(id_):
        raise _refusal(
            "The URL holds a user name, password or token, which would be stored with the run.",
            "Take it out, and give it to git instead: use an ssh URL, or a credential helper "
            "(`gh auth setup-git`, or see `git help credentials`).",
        )
    address = _parsed(id_.removeprefix("git+")) if id_.isprintable() else None
    if address is None:
        if not _LIKE_AN_ADDRESS.match(id_):
            return None
        raise _refusal(
            "The id looks like a git address, but cannot be read as one.",
            "Write github:owner/repo@ref:path, or an https, ssh or file URL followed by "
            "@ref:path, with no password. Both @ref and :path are optional.",
        )
    if not _REF.fullmatch(address.ref):
        raise _refusal(
            f"{shorten(address.ref)!r} cannot be a ref.", "Name a branch, tag or commit."
        )
    path = PurePosixPath(address.path)
    if path.is_absolute() or ".." in path.parts:
        raise _refusal(
            f"The path {shorten(path)!r} leaves the repository.",
            "Write it from the repository's root, with no leading / and no `..`.",
        )
    return address


def _parsed(text: str) -> GitAddress | None:
    if page := _GITHUB_PAGE.fullmatch(text):
        return GitAddress(f"https://github.com/{page[1]}.git", page[2], page[3])
    if text.startswith("github:"):
        short = _GITHUB.fullmatch(text)
        return short and _selecting(f"https://github.com/{short[1]}.git", short[2])
    remote = _URL.fullmatch(text) or _SCP.fullmatch(text)
    repository = remote and _REPOSITORY.fullmatch(remote[2])
    if not remote or not repository or repository[1].startswith("-"):
        return None
    return _selecting(remote[1] + repository[1], repository[2])


def _selecting(url: str, selection: str | None) -> GitAddress | None:
    chosen = _SELECTION.fullmatch(selection or "")
    return chosen and GitAddress(url, chosen[1] or "HEAD", chosen[2] or "")


def _refusal(cause: str, mend: str) -> InputError:
    return InputError(cause, key="environment.id", mend=mend)
