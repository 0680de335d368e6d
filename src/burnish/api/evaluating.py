"""`burnish.evaluate`."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from burnish.blocking import run_blocking
from burnish.client.login import current, holding
from burnish.display.evaluation import show_evaluation
from burnish.display.progress import showing_progress
from burnish.errors import InputError
from burnish.experiments.evaluation import session
from burnish.experiments.evaluation.request import Request
from burnish.experiments.evaluation.result import EvaluatedShard, Evaluation
from burnish.experiments.evaluation.subject import Target, is_config, of_environment, of_target
from burnish.redaction import protect

PathLike = str | os.PathLike[str]

_OPTIONS = {
    **dict.fromkeys(("model", "revision"), "--model"),
    "environment.params.": "--param",
    "eval.environments.": "--also",
}


def evaluate(
    target: Target | None = None,
    *,
    environment: PathLike | None = None,
    params: Mapping[str, Any] | None = None,
    model: PathLike | None = None,
    url: str | None = None,
    api_key_env: str | None = None,
    split: str = "dev",
    samples: int = 1,
    threshold: float | None = None,
    tasks: str | Sequence[str] = (),
    also: PathLike | Sequence[PathLike] = (),
    shard: tuple[int, int] | None = None,
    merge: bool = False,
    fresh: bool = False,
    concurrency: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Evaluation | EvaluatedShard:
    """Score a model on a split. An adapter is scored beside its base, on the same tasks.

    The same call resumes. It gives an `EvaluatedShard` only with `shard`.

    Args:
        target: A run, NAME/step-N or a run's adapter folder. Or a config, as a file or a dict.
        environment: In place of a target: an environment's id. It needs a `model`.
        params: For that environment.
        model: In place of the config's: a Hub id, a folder, a run, an adapter, or a name at `url`.
        url: An OpenAI-style endpoint that plays the episodes.
        api_key_env: The environment variable that holds the endpoint's key.
        split: "dev", "train", or for a final verdict "test".
        samples: Episodes of each task. With several, the result has pass@k.
        threshold: The lowest score that is a pass. By default 1.
        tasks: The ids of the only tasks to score. The result is then labelled as biased.
        also: Further environments to score, to show forgetting.
        shard: (i, n), to play only part i of n, counted from 1.
        merge: Join the finished shards of the same call.
        fresh: Use no earlier episode.
        concurrency: Episodes at once.
        overrides: Values that replace the config's, such as `{"eval.max_examples": 1000}`.
        quiet: Print nothing.

    Raises:
        InputError: The target, an argument or a file cannot be used.
        BurnishError: Most episodes got no score. The scores so far are kept.
    """
    request = Request(
        split=split,
        samples=samples,
        threshold=threshold,
        tasks=_texts(tasks),
        also=_texts(also),
        model=None if model is None else os.fspath(model),
        url=url,
        api_key_env=api_key_env,
        concurrency=concurrency,
        shard=shard,
        merge=merge,
        fresh=fresh,
    )
    stream = None if quiet else sys.stdout
    result = carry_out(target, environment, params or {}, overrides or {}, request, stream)
    if stream:
        show_evaluation(result, stream)
    return result


def carry_out(
    target: Target | None,
    environment: PathLike | None,
    params: Mapping[str, Any],
    overrides: Mapping[str, Any],
    request: Request,
    progress: TextIO | None,
) -> Evaluation | EvaluatedShard:
    settings = {f"environment.params.{name}": one for name, one in params.items()} | {**overrides}
    if (target is None) == (environment is None):
        mend = "To score a run on another environment, pass it as `model`."
        raise InputError("evaluate() takes either a target or an environment.", mend=mend)
    is_run = not (target is None or isinstance(target, Mapping) or is_config(target))
    if login := holding(target) if is_run else current():
        from burnish.api.remote.results import evaluate as evaluate_there

        id_ = None if environment is None else os.fspath(environment)
        with showing_progress(progress) as say:
            return evaluate_there(login, target, id_, (params, overrides), request, say)
    with _naming_options(overrides):
        if target is None:
            subject = of_environment(environment or "", settings, request)
        else:
            subject = of_target(target, settings, request)
        with subject.source.locating_errors(), showing_progress(progress) as say:
            protect(subject.config().secrets)
            return run_blocking(session.carry_out(subject, request, say))


@contextmanager
def _naming_options(overrides: Mapping[str, Any]) -> Iterator[None]:
    """Some options become overrides, and an error must not blame a `--set` that nobody gave."""
    try:
        yield
    except InputError as error:
        key = (error.where or "").removeprefix("--set ")
        if key != error.where and key not in overrides:
            meant = (option for start, option in _OPTIONS.items() if key.startswith(start))
            error.where = next(meant, error.where)
        raise


def _texts(given: PathLike | Sequence[Any]) -> list[str]:
    return list(map(str, [given] if isinstance(given, str | os.PathLike) else given))
