"""What the worker, the keeper and the followers share: how they start, speak and end."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any, NoReturn

import psutil

TITLES = {"wandb": "W&B", "tensorboard": "TensorBoard"}
SUCCEEDED = b"."  # a pipe that closes without this means that training failed, or was killed
_BOOT = (
    "import json, sys; sys.path[:] = sys.argv[2:]; from burnish.sinks.{} import main; "
    "main(**json.loads(sys.argv[1]))"
)


def start(program: str, arguments: dict[str, Any], **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOT.format(program), json.dumps(arguments), *sys.path],
        bufsize=0,
        stdin=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        **options,
    )


def tell(pipe: int, line: str) -> None:
    with suppress(OSError):  # the worker may be gone
        os.write(pipe, " ".join(line.split()).encode(errors="replace") + b"\n")


def exit_with_descendants() -> NoReturn:
    """Killing the process group would miss wandb's service, which has a session of its own."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    os._exit(0)  # a library's threads and exit handlers could wait for ever
