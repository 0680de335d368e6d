"""A v1 harness for tasks without tools. verifiers' own starts a program for every turn."""

from typing import Any

import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire

from burnish.envs.foreign.verifiers.loopback import loopback_client
from burnish.types import Message

__all__ = ["Chat"]  # where verifiers looks


class Chat(vf.Harness[vf.HarnessConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: Any,
        data: Any,
    ) -> Any:
        async with loopback_client() as client:
            answer = await client.post(
                f"{endpoint}/chat/completions",
                json={"model": ctx.model, "messages": opening_of(data)},
                headers={"Authorization": f"Bearer {secret}"},
            )
        # A task's @stop refuses the request too, and verifiers knows when that is the cause.
        return vf.ProgramResult(exit_code=int(answer.is_error), stdout="", stderr=answer.text)


def opening_of(data: Any) -> list[Message]:
    system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
    if isinstance(data.prompt, str):
        return [*system, {"role": "user", "content": data.prompt}]
    return [*system, *map(message_to_wire, data.prompt or ())]
