"""A dataset on the Hugging Face Hub, as local files, pinned to one commit.

`datasets` says which files make up each split. Burnish reads them itself where it can, because
that library turns `007` into 7 and `2024-01-02` into a timestamp.
"""

import dataclasses
import importlib.util
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.envs.data.names import OTHER_SUFFIXES, SUFFIXES, split_named
from burnish.envs.data.reading import MAX_FILE_BYTES
from burnish.errors import InputError, shorten

_ID = re.compile(
    r"(?P<repo>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::(?P<config>[\w.+-]+))?(?:@(?P<revision>\w[\w./-]*))?",
    re.ASCII,
)
_FORMATS = ("json", "csv", "parquet", "arrow", "text")
# A dataset's card may set these without changing what its files mean.
_PLAIN_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "features", "sep"}
_KEY = "environment.id"
_OWN_COPY = "Save the rows that you want as a file, and name that file."


@dataclass(frozen=True)
class Download:
    files: dict[str, list[str]]  # by split
    labels: dict[str, list[str]]  # the class names of each column that holds their numbers
    passed_over: list[str]  # the other splits


def is_hub_id(id: str) -> bool:
    """Whether it has the form `owner/name[:config][@revision]`, and is not a file's name."""
    match = _ID.fullmatch(id)
    suffixes = (*SUFFIXES, *OTHER_SUFFIXES, ".py", ".txt")
    return match is not None and ".." not in id and not match["repo"].lower().endswith(suffixes)


def pin(id: str, commit: str | None = None) -> str:
    """The commit to read: the given one, or else the one that the id names now."""
    repo, _, revision = _parts(id)
    if not commit:
        from huggingface_hub import HfApi

        try:
            pinned = HfApi().resolve_revision(repo, repo_type="dataset", revision=revision)
        except Exception as error:  # the client passes on its HTTP library's errors as they are
            raise _explain(id, error) from None
        commit = pinned.resolved
    if not _cached(id, commit):
        _check_access(id)
        _require_datasets(id)
    return commit


def download(id: str, commit: str) -> Download:
    """Needs no network for a commit that was downloaded before."""
    if cached := _cached(id, commit):
        return cached
    _require_datasets(id)
    try:
        found = _fetch(id, commit)
        index = _index(id, commit)
        draft = index.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(dataclasses.asdict(found)))
        draft.replace(index)
    except InputError:
        raise
    except Exception as error:
        raise _explain(id, error) from None
    return found


def _parts(id: str) -> tuple[str, str | None, str | None]:
    if not (match := _ID.fullmatch(id)):
        cause = f"{shorten(id)!r} is not the id of a dataset on the Hub."
        raise InputError(cause, key=_KEY, mend="Write it as owner/name[:config][@revision].")
    return match["repo"], match["config"], match["revision"]


def _index(id: str, commit: str) -> Path:
    """Where a download is recorded. Offline, `datasets` would give its newest copy instead."""
    from huggingface_hub import cached_assets_path

    repo, config, _ = _parts(id)
    return cached_assets_path("burnish", repo, commit) / f"config-{config or ''}.json"


def _cached(id: str, commit: str) -> Download | None:
    try:
        found = Download(**json.loads(_index(id, commit).read_bytes()))
    except (OSError, TypeError, ValueError):
        return None
    complete = all(Path(file).is_file() for files in found.files.values() for file in files)
    return found if complete else None


def _check_access(id: str) -> None:
    """A gated dataset tells anyone its commit, so that alone shows nothing."""
    from huggingface_hub import HfApi, constants, errors

    try:
        if constants.is_offline_mode():
            raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set.")
        HfApi().auth_check(_parts(id)[0], repo_type="dataset")
    except Exception as error:
        # Mirrors may lack this call, so only a refusal or silence counts.
        if isinstance(error, errors.GatedRepoError) or _status(error) is None:
            raise _explain(id, error) from None


def _require_datasets(id: str) -> None:
    if not importlib.util.find_spec("datasets"):
        raise InputError(
            f"{id} is a dataset on the Hub, and reading it needs the package `datasets`.",
            key=_KEY,
            mend="Install it: pip install 'burnish[datasets]'",
        )


def _fetch(id: str, commit: str) -> Download:
    import datasets
    from huggingface_hub import HfApi

    repo, config, _ = _parts(id)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a host other than the Hub
    # The prefix keeps a local folder of the same name from being read instead.
    builder = datasets.load_dataset_builder(f"hf://datasets/{repo}", config, revision=commit)
    if builder.name == "cache":
        raise ConnectionError("the Hub did not answer.")
    urls = {str(split): list(files) for split, files in (builder.config.data_files or {}).items()}
    prefix = f"hf://datasets/{repo}@{commit}/"
    paths = {split: [url.removeprefix(prefix) for url in urls[split]] for split in urls}
    if builder.name not in _FORMATS:
        cause = f"The dataset {id} holds {builder.name} files, not rows of text."
        raise InputError(cause, key=_KEY, mend=_OWN_COPY)
    if not all(url.startswith(prefix) for files in urls.values() for url in files):
        cause = f"The dataset {id} points to files outside itself, which cannot be pinned."
        raise InputError(cause, key=_KEY, mend=_OWN_COPY)
    splits = _splits(id, list(paths))
    wanted = [path for split in splits.values() for path in paths[split]]
    as_they_are = _has_plain_options(builder.config) and all(p.endswith(SUFFIXES) for p in wanted)
    _check_size(id, commit, wanted if as_they_are else [p for ps in paths.values() for p in ps])
    if as_they_are:
        get = HfApi().hf_hub_download
        files = {
            ours: [get(repo, path, repo_type="dataset", revision=commit) for path in paths[theirs]]
            for ours, theirs in splits.items()
        }
    else:
        builder.download_and_prepare()
        files = {ours: [_as_parquet(builder, theirs)] for ours, theirs in splits.items()}
    features = builder.info.features or {}
    labels = {name: kind.names for name, kind in features.items() if hasattr(kind, "int2str")}
    return Download(files, labels, [split for split in paths if split not in splits.values()])


def _splits(id: str, names: list[str]) -> dict[str, str]:
    """The dataset's own name for each of train, dev and test."""
    splits = {split: name for name in reversed(names) if (split := split_named(name))}
    if "train" not in splits:
        cause = f"The dataset {id} has no train split. It has: {shorten(', '.join(names))}."
        raise InputError(cause, key=_KEY, mend=_OWN_COPY)
    return splits


def _has_plain_options(config: Any) -> bool:
    options = (field for field in dataclasses.fields(config) if field.name not in _PLAIN_OPTIONS)
    return all(getattr(config, option.name) == option.default for option in options)


def _check_size(id: str, commit: str, paths: list[str]) -> None:
    from huggingface_hub import HfApi

    size, repo = 0, _parts(id)[0]
    for start in range(0, len(paths), 100):
        some = paths[start : start + 100]
        files = HfApi().get_paths_info(repo, some, repo_type="dataset", revision=commit)
        size += sum(getattr(file, "size", 0) for file in files)
        if size > MAX_FILE_BYTES:
            cause = f"The dataset {id} is larger than the limit of {MAX_FILE_BYTES // 2**20:,} MB."
            raise InputError(cause, key=_KEY, mend=_OWN_COPY)


def _as_parquet(builder: Any, split: str) -> str:
    import pyarrow.parquet

    path = Path(builder.cache_dir) / f"{split}.parquet"
    draft = path.with_suffix(f".{os.getpid()}")
    pyarrow.parquet.write_table(builder.as_dataset(split).data.table, draft)
    return str(draft.replace(path))


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(id: str, error: BaseException) -> InputError:
    from huggingface_hub import errors

    repo, config, revision = _parts(id)
    reasons = [error]
    while reasons[-1].__cause__:
        reasons.append(reasons[-1].__cause__)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(reason, kinds) for reason in reasons)

    if caused_by(errors.GatedRepoError):
        cause = f"The dataset {repo} is gated, and this machine has no access to it."
        mend = f"Accept its terms at https://huggingface.co/datasets/{repo}, then `hf auth login`."
    elif caused_by(errors.RevisionNotFoundError):
        cause = f"The dataset {repo} has no revision {revision or 'that this run is pinned to'}."
        mend = "Name one of its branches, tags or commits."
    elif caused_by(errors.HFValidationError) or {*map(_status, reasons)} & {401, 403, 404}:
        cause = f"{repo!r} is neither a file, a folder nor a dataset that the Hub will serve."
        mend = "Check the spelling. For a private dataset, run `hf auth login`."
    elif "Dataset scripts" in str(error):
        cause, mend = f"The dataset {repo} is made by a script, which is never run.", _OWN_COPY
    elif isinstance(error, ValueError) and re.match("Config name|BuilderConfig", str(error)):
        problem = f"has no config {config!r}" if config else "has several configs"
        listed = re.search(r"\[(.*)\]", str(error))
        cause = f"The dataset {repo} {problem}."
        mend = f"Write {repo}:CONFIG, with one of {shorten(listed[1] if listed else 'them', 300)}."
    elif caused_by(errors.RevisionResolutionError, ConnectionError) or _is_transport(reasons):
        cause = f"The dataset {repo} is not in the cache, and the Hub cannot be reached."
        mend = "Check the spelling, the network and HF_HUB_OFFLINE, or name a local file."
    else:
        cause, mend = f"Cannot read the dataset {repo}: {shorten(reasons[-1], 200)}", _OWN_COPY
    return InputError(cause, key=_KEY, mend=mend)


def _is_transport(reasons: list[BaseException]) -> bool:
    import httpx2

    return any(isinstance(r, httpx2.TransportError) or (_status(r) or 0) >= 500 for r in reasons)
