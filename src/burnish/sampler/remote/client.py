"""The remote sampler."""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from burnish.errors import RunError
from burnish.sampler.generation import Generation
from burnish.sampler.guide import Guide
from burnish.sampler.protocol import Request
from burnish.sampler.remote import wire
from burnish.sampler.remote.replica import Replica
from burnish.sampler.remote.versions import Versions
from burnish.types import Sample, Token

Ask = Callable[[Replica], Awaitable[list[wire.Drawn]]]


@dataclass(frozen=True)
class RemoteSampler:
    send: Callable[[int, Ask], Awaitable[list[wire.Drawn]]]  # to the replica of a group
    versions: Versions
    tokenizer: Any
    vocabulary: int
    on_progress: Callable[[], None] = lambda: None

    async def sample(
        self, request: Request, on_token: Callable[[Token], None] | None = None
    ) -> Sample:
        """A server cannot tell reasoning from the answer. So if it stops too soon, it goes on."""
        if min(request.prompt) < 0:
            raise RunError(
                "Prompts go to a server as token ids, which cannot carry an image.",
                key="sampler",
                mend="Remove [sampler].",
            )
        has_stops, adapter = request.sampling.stop_sequences, request.adapter
        guide = Guide(request, self.tokenizer, self.vocabulary) if has_stops else None
        generation = Generation(request, on_token, guide)
        with self.versions.holding(adapter) if adapter else nullcontext() as folder:
            while not generation.finish_reason:
                for drawn in await self.send(request.group, partial(self._ask, generation, folder)):
                    if not generation.finish_reason:
                        generation.allowed = drawn.allowed
                        generation.add(drawn.token, drawn.logprob)
                self.on_progress()
        return generation.sample()

    def reset(self, to_train: bool = False) -> None:
        """A server's caches are its own. No version's name is reused, so none can be stale."""

    async def _ask(
        self, generation: Generation, folder: Path | None, replica: Replica
    ) -> list[wire.Drawn]:
        request, model = generation.request, folder.name if folder else replica.base["id"]
        body = wire.completion(request, model, tuple(generation.tokens))
        answer = await replica.complete(body, folder)
        return wire.drawn(answer, request, self.vocabulary, replica.url)
