"""A name that comes over the network leads to a run in the runs folder, or to nothing."""

from burnish.errors import shorten, suggest
from burnish.openai_api.errors import ApiError
from burnish.runs.folder import RunFolder
from burnish.runs.reference import all_runs, run_by_name


def existing_run(reference: str, with_step: bool = False) -> RunFolder:
    if not (run := run_by_name(reference, with_step)):
        raise unknown_run(reference)
    return run


def unknown_run(reference: str) -> ApiError:
    hint = suggest(reference[:100], [run.name for run in all_runs()])
    mend = hint if hint.startswith("Did") else "`burnish runs list` shows those that it has."
    return ApiError(404, f"The server has no run {shorten(reference)!r}. {mend}")
