"""A teacher behind a server that returns prompt logprobs, as vLLM's /v1/completions does."""

import asyncio
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx2

from burnish.config.schema import TEACHER_KEY
from burnish.config.servers import authorization, key_in
from burnish.errors import BurnishError, InputError, RunError, shorten
from burnish.templates.chat import ChatTemplate
from burnish.templates.rendering import GREETING
from burnish.types import Ids

WAITS_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)  # between tries
_TIMEOUT_SECONDS, _AT_ONCE = 300.0, 16
_MISSING = -9999
_TOO_LONG = re.compile(r"maximum (context|model) length|max_model_len")
_PROBE = "Every quiet harbour keeps seventeen lanterns burning"


@dataclass(frozen=True)
class RemoteTeacher:
    url: str
    model: str
    on_progress: Callable[[], None] = lambda: None

    async def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float] | None]:
        distinct, room = list(dict.fromkeys(pairs)), asyncio.Semaphore(_AT_ONCE)

        async def one(client: httpx2.AsyncClient, prompt: Ids, reply: Ids) -> list[float] | None:
            async with room:
                entries = await self._ask(client, prompt, reply, WAITS_SECONDS) if reply else []
            return None if entries is None else [entry["logprob"] for entry in entries]

        async with self._client() as client:
            asking = [asyncio.create_task(one(client, *pair)) for pair in distinct]
            try:
                found = dict(zip(distinct, await asyncio.gather(*asking), strict=True))
            finally:
                for task in asking:
                    task.cancel()
        return [found[pair] for pair in pairs]

    async def probe(self, template: ChatTemplate) -> None:
        """That it answers, and reads ids as the same words that its template here does."""
        reply = template.encode_rest(_PROBE)
        try:
            async with self._client() as client:
                entries = await self._ask(client, template.prompt([GREETING]).ids, reply, ())
        except RunError as error:
            raise InputError(error.cause, key=error.key, mend=error.mend) from None
        spelled = [entry.get("decoded_token") for entry in entries or ()]
        if None not in spelled and _letters("".join(map(str, spelled))) != _letters(_PROBE):
            raise InputError(
                f"The teacher's server has another tokenizer: it reads {_PROBE!r} as "
                f"{shorten(''.join(map(str, spelled)))!r}.",
                key="train.teacher_tokenizer",
                mend="Set train.teacher_tokenizer to the Hub id or folder of the model it serves.",
            )

    def _client(self) -> httpx2.AsyncClient:
        headers = authorization(key_in(TEACHER_KEY))
        return httpx2.AsyncClient(headers=headers, timeout=_TIMEOUT_SECONDS)

    async def _ask(
        self, client: httpx2.AsyncClient, prompt: Ids, reply: Ids, waits: Sequence[float]
    ) -> list[dict[str, Any]] | None:
        """None if it is too long for the server, whose limit may be below the model's."""
        url = f"{self.url.rstrip('/').removesuffix('/completions')}/completions"
        body = {
            "model": self.model,
            "prompt": prompt + reply,
            "max_tokens": 1,
            "prompt_logprobs": 0,
        }
        for wait in (*waits, None):
            try:
                response = await client.post(url, json=body)
            except httpx2.RequestError as error:
                trouble = f"cannot be reached: {shorten(str(error) or type(error).__name__)}"
            else:
                if response.status_code not in (408, 429) and response.status_code < 500:
                    self.on_progress()
                    return _entries(response, len(prompt), reply)
                trouble = _complaint(response)
            if wait is not None:
                self.on_progress()
                await asyncio.sleep(wait)
        raise _failed(trouble, "Check that it is up. The same command then goes on.")


def _entries(response: httpx2.Response, start: int, reply: Ids) -> list[dict[str, Any]] | None:
    if response.status_code == 400 and _TOO_LONG.search(response.text):
        return None
    if response.status_code in (401, 403):  # not quoted: the body may spell out part of the key
        raise _failed(f"refused the key (HTTP {response.status_code})", f"Set {TEACHER_KEY}.")
    if response.status_code != 200:
        mend = "Check train.teacher_model, and that the address ends in /v1."
        raise _failed(_complaint(response), mend)
    try:
        listed = response.json()["choices"][0]["prompt_logprobs"][start:]
        entries = [at[str(token)] for at, token in zip(listed, reply, strict=True)]
        if all(_MISSING < entry["logprob"] < math.inf for entry in entries):
            return entries
    except (ValueError, LookupError, TypeError):
        pass
    mend = "Use a server with vLLM's prompt_logprobs. Chat APIs do not have them."
    raise _failed("did not return a logprob for every token of the prompt", mend)


def _complaint(response: httpx2.Response) -> str:
    return f"answered HTTP {response.status_code}: {shorten(response.text, 200)!r}"


def _failed(trouble: str, mend: str) -> BurnishError:
    return RunError(f"The teacher's server {trouble}.", key="train.teacher_url", mend=mend)


def _letters(text: str) -> str:
    return "".join(filter(str.isascii, filter(str.isalpha, text)))  # servers mark spaces variously
