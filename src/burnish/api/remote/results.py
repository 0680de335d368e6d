"""`eval` and `export`, on the server."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from burnish.api.remote.training import secrets_of_run
from burnish.client.bundle import Bundle
from burnish.client.connection import Connection, route
from burnish.client.following import Follower, secrets_for
from burnish.client.login import Login
from burnish.client.project import Project, check_no_secret
from burnish.client.transfer import download
from burnish.client.wire import EvalOrder, ExportOrder
from burnish.config.source import ConfigSource
from burnish.errors import BurnishError
from burnish.experiments.evaluation.request import Request
from burnish.experiments.evaluation.result import EvaluatedShard, Evaluation
from burnish.experiments.evaluation.subject import Target, is_config
from burnish.exporting.destination import check_room, filling
from burnish.exporting.result import Dtype, Export, Format
from burnish.training.progress import Say, size


def evaluate(
    login: Login,
    target: Target | None,
    environment: str | None,
    settings: tuple[Mapping[str, Any], Mapping[str, Any]],
    request: Request,
    say: Say,
) -> Evaluation | EvaluatedShard:
    """`settings` are the environment's params, and the overrides."""
    params, overrides = settings
    if environment and environment.endswith(".toml"):
        target, environment = environment, None
    has_config = isinstance(target, Mapping) or (target is not None and is_config(target))
    source = ConfigSource.read(target if target and has_config else {}, overrides)
    with Connection(login) as server, source.locating_errors():
        run = None if has_config else target
        say(f"On {server.url}, as {server.caller.user}.")
        secrets = secrets_of_run(server, str(run).partition("/")[0], say) if run else {}
        configs = [source.load()] if has_config else []
        listed = overrides.get("environment.secrets")
        needed = [
            *(name for config in configs for name in config.needed_variables()),
            *(map(str, listed) if isinstance(listed, list) else ()),
            *filter(None, [request.api_key_env]),
        ]
        secrets |= secrets_for(needed, say)  # first, so that what holds one stays behind
        check_no_secret([params, overrides, request.url])
        project = Project(server, say)

        def typed(key: str, value: str) -> str:
            return project.take_typed(key, value, source.folder)

        fields: dict[str, Any] = asdict(request) | {"run": run, "params": params}
        fields["overrides"] = {  # one by one, since None unsets a key
            key: project.take(key, value, source.folder) for key, value in overrides.items()
        }
        fields["environment"] = environment and typed("environment.id", environment)
        fields["also"] = [typed("environment.id", one) for one in request.also]
        if request.model and not request.url:
            fields["model"] = typed("train.init_from_adapter", request.model)
        file = project.take_config(source, source.settings, configs)
        bundle, origin = project.send(file, publish=False)
        order = EvalOrder(**fields, project=bundle, secrets=secrets)
        result = Follower(server, say, origin).carry_out(order).result
        return (
            server.parsed(EvaluatedShard, result)
            if request.shard
            else server.parsed(Evaluation, result)
        )


def export(
    login: Login, run: str, to: Path, format: Format, dtype: Dtype | None, say: Say
) -> Export:
    """It is made there, and then fetched."""
    with Connection(login) as server:
        job = Follower(server, say).carry_out(ExportOrder(run=run, format=format, dtype=dtype))
        made = server.parsed(Export, job.result)
        names = server.parsed(Bundle, {"folders": made.files}).folders  # none leads out of `to`
        check_room(to, made.bytes)
        say(f"Fetching {size(made.bytes)} from {server.url}…")
        with filling(to) as folder:
            for name in names:
                download(server, route("jobs", job.id, "export", name), folder / name)
        with suppress(BurnishError):  # or else it is removed later
            server.call("DELETE", route("jobs", job.id, "export"), type(None))
    return made.model_copy(update={"path": to})
