"""`burnish.run_server`."""

import ctypes
import os
import sys
from collections.abc import Sequence

from burnish.display.text import write
from burnish.hosting.http import serve_http
from burnish.invocation import command
from burnish.server.app import build_app
from burnish.server.settings import Settings
from burnish.server.team import Team
from burnish.serving.address import bound, listen

_PR_SET_DUMPABLE = 4
_TRUST = "A member's environment is code that runs here, with this user's rights."


def run_server(
    *,
    host: str = "127.0.0.1",
    port: int = 8200,
    concurrency: int | None = None,
    gpus: str | Sequence[str | int] | None = None,
    max_models: int = 2,
    max_upload_mb: int = 1000,
    share: str | Sequence[str] = (),
    data: str | os.PathLike[str] | None = None,
    new_admin_key: bool = False,
) -> None:
    """Serve the runs folder to a team, until interrupted. Its jobs go on without it.

    Args:
        host: The address to listen on. Every request needs a key, on any address.
        port: 0 picks a free one. The URL is printed once the server is ready.
        concurrency: How many jobs train or evaluate at once. By default 1, or one for each GPU.
        gpus: The GPUs to share out, as in CUDA_VISIBLE_DEVICES. A job sees only its own.
        max_models: How many base models may be in memory for deployments and chats.
        max_upload_mb: The most that one environment or one job's files may have.
        share: Variables of this process that every job is given, such as HF_TOKEN.
        data: The folder for its database and uploads. By default .server in the runs folder.
        new_admin_key: Print another admin's key, as a first start does.
    """
    settings = Settings.checked(data, concurrency, gpus, max_models, max_upload_mb, share)
    with bound(host, port, has_key=True) as listener, Team.opened(settings) as team:
        app = build_app(team)
        _hide_variables()
        team.site.runs()  # so that even the first page finds the ended runs already read
        listen(listener)  # before a key is made, which an error would leave unseen

        def announce(url: str) -> None:
            lines = [_TRUST]
            if new_admin_key or not team.keys.admins():
                key = team.keys.create("admin", "admin").key
                lines += [f"An admin's key, which is shown only this once: {key}"]
            lines += [f"Runs are in {settings.runs}. To use them: {command('login', url)}"]
            write("\n".join([*lines, f"The server and its dashboard are at {url}"]), sys.stdout)

        serve_http(app, listener, announce)


def _hide_variables() -> None:
    """On Linux, a user's processes can otherwise read each other's, in /proc."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
