"""The classic chat client, for an episode's endpoint. Importing it needs verifiers."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import verifiers
from openai import AsyncOpenAI

from burnish.envs.agents.endpoint import Endpoint
from burnish.envs.foreign.verifiers.loopback import loopback_client


class _Client(verifiers.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """To verifiers an empty reply is a server's fault. Here it is one to be trained against."""

    async def raise_from_native_response(self, response: Any) -> None:
        if not response.usage.completion_tokens:  # past a cap: it stops, and scores what it has
            raise verifiers.OverlongPromptError

    async def from_native_response(self, response: Any) -> Any:
        read = await super().from_native_response(response)
        read.message.content = response.choices[0].message.content
        return read


@asynccontextmanager
async def client_for(endpoint: Endpoint) -> AsyncIterator[Any]:
    transport = loopback_client()
    async with AsyncOpenAI(
        base_url=endpoint.base_url, api_key=endpoint.api_key, timeout=None, http_client=transport
    ) as client:
        yield _Client(client)
