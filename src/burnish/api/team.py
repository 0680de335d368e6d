"""What only a team server has: logins, keys, its queue, published environments and deployments."""

import os
import sys
from pathlib import Path

from burnish.client import login as logins
from burnish.client.connection import PATIENT, Connection, route
from burnish.client.packing import Packer
from burnish.client.project import absolute
from burnish.client.transfer import LocalEnvironment, download
from burnish.client.wire import (
    Caller,
    Deployment,
    DeployRequest,
    Job,
    Key,
    KeyRequest,
    PublishedEnvironment,
    Pulled,
    Role,
)
from burnish.config.text import missing_file
from burnish.display.progress import showing_progress
from burnish.envs.loader import HARBOR
from burnish.errors import InputError
from burnish.runs.files import staged

Place = str | os.PathLike[str]


def login(url: str, key: str) -> Caller:
    """Try the key, and store it. Commands and functions then work on that server's runs."""
    given = logins.Login.checked(url, key)
    with Connection(given) as server:
        caller = server.caller
    logins.store(given)
    return caller


def logout() -> bool:
    """Forget the stored key, which stays valid. Says whether there was one."""
    return logins.forget()


def create_key(user: str, *, role: Role = "member") -> Key:
    """For an admin. `role` is "read-only", "member" or "admin". Its `key` is never shown again."""
    with _server() as server:
        return server.call("POST", route("keys"), Key, KeyRequest(user=user, role=role))


def list_keys() -> list[Key]:
    with _server() as server:
        return server.call("GET", route("keys"), list[Key])


def revoke_key(id: str) -> Key:
    """By the id that `list_keys` gives. It ends that key's browser sessions too."""
    with _server() as server:
        return server.call("DELETE", route("keys", id), Key)


def list_jobs() -> list[Job]:
    """What is running or waiting in the server's queue, oldest first."""
    with _server() as server:
        return server.call("GET", route("jobs"), list[Job])


def cancel_job(id: str) -> Job:
    """Stop a job, and wait for that. One that has ended is left as it is."""
    with _server() as server:
        return server.call("POST", route("jobs", id, "cancel"), Job, timeout=PATIENT)


def push_environment(
    environment: Place, *, name: str | None = None, quiet: bool = False
) -> PublishedEnvironment:
    """Publish a folder or a file, or "harbor:FOLDER". The same files give the same version."""
    has_tasks = (given := os.fspath(environment)).startswith(HARBOR)
    path = absolute(Path(os.path.expanduser(given.removeprefix(HARBOR))))  # noqa: PTH111
    if not (given.removeprefix(HARBOR) and os.path.exists(path)):  # noqa: PTH110 (never an error)
        raise missing_file(Path(given), "data file or folder")
    if path.suffix == ".toml":
        raise InputError(f"{path.name} is a config.", mend="Name the environment's folder or file.")
    with _server() as server, showing_progress(None if quiet else sys.stderr) as say:
        packer = Packer(server.caller.max_upload_bytes)
        local = LocalEnvironment(path, packer, has_tasks)
        for warning in packer.warnings():
            say(f"warning: {warning}")
        return local.push(server, say, name)


def list_environments() -> list[PublishedEnvironment]:
    """Every version on the server, with each environment's latest first."""
    with _server() as server:
        return server.call("GET", route("environments"), list[PublishedEnvironment])


def pull_environment(id: str, to: Place | None = None) -> Path:
    """Fetch a version into a new or empty folder, which by default has the environment's name."""
    with _server() as server:
        found = server.call("GET", route("environments", id.removeprefix(HARBOR)), Pulled)
        path = Path(os.path.realpath(Path(found.environment.name).name if to is None else to))
        try:
            if path == Path.cwd() or (path.exists() and (path.is_file() or any(path.iterdir()))):
                mend = "Name a new folder, with --to. What is there has been left as it is."
                raise InputError("Something has that name already.", where=str(path), mend=mend)
            with staged(path) as folder:
                found.bundle.write(
                    folder, lambda digest, to: download(server, route("files", digest), to, digest)
                )
        except OSError as error:
            cause = f"Cannot write the environment: {error.strerror}."
            raise InputError(cause, where=str(error.filename or path)) from None
    return path


def deploy(run: str, *, name: str | None = None) -> Deployment:
    """Serve a copy of NAME or NAME/step-N, once it has loaded. It replaces one of the same name."""
    with _server() as server:
        request = DeployRequest(run=run, name=name)
        made = server.call("POST", route("deployments"), Deployment, request, timeout=PATIENT)
    return made.model_copy(update={"url": f"{server.url}/v1"})


def undeploy(name: str) -> None:
    with _server() as server:
        server.call("DELETE", route("deployments", name), type(None))


def list_deployments() -> list[Deployment]:
    with _server() as server:
        found = server.call("GET", route("deployments"), list[Deployment])
    return [one.model_copy(update={"url": f"{server.url}/v1"}) for one in found]


def _server() -> Connection:
    return Connection(logins.required())
