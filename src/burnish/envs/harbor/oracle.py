"""A task's own solution: run as Harbor runs it, and as a transcript to learn from."""

import re

from burnish.envs.harbor.agent import TOOL_NAME
from burnish.envs.harbor.task_folder import SCRIPT_SECONDS, SOLVE_SCRIPT, TaskFolder
from burnish.envs.sandboxes.protocol import CommandResult, Sandbox
from burnish.errors import InputError
from burnish.types import Message

_NEXT_CALL = re.compile(r"^# step[ \t]*$", re.MULTILINE)
_LEADING_COMMENTS = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)+")


async def solve(sandbox: Sandbox, folder: TaskFolder) -> CommandResult:
    await sandbox.copy_in(folder.path / "solution", "/solution")
    return await sandbox.run(
        f"chmod +x /{SOLVE_SCRIPT} && /{SOLVE_SCRIPT}",
        timeout=folder.file.agent.timeout_sec or SCRIPT_SECONDS,
        max_output=1000,
        variables=folder.variables(folder.file.solution.env),
    )


def transcript(folder: TaskFolder) -> list[Message] | None:
    """The script as calls of the tool. Whether they work without /solution is for a gate to say."""
    try:
        script = folder.text(SOLVE_SCRIPT)
    except InputError:
        return None
    commands = (_LEADING_COMMENTS.sub("", part).strip() for part in _NEXT_CALL.split(script))
    calls = [{"name": TOOL_NAME, "arguments": {"command": one}} for one in commands if one]
    replies = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    return [*replies, {"role": "assistant", "content": "Done."}]
