"""Which replica takes a request. One that fails is left out until it answers again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from burnish.errors import RunError
from burnish.sampler.remote.replica import Replica, Unavailable

T = TypeVar("T")

OUTAGE_SECONDS = 600.0  # for which a run waits when no replica is left
CHECK_SECONDS, RETRY_SECONDS = 5.0, 0.5
MAX_TRIES = 8  # for a request that may itself be what brings servers down
_REMEMBERED_GROUPS = 2**16


class Fleet:
    def __init__(
        self, replicas: Sequence[Replica], say: Callable[[str], None], on_wait: Callable[[], None]
    ) -> None:
        """The replicas are connected."""
        self._say, self._on_wait = say, on_wait
        # Each that is up, with the future that gets the reason when it goes down.
        self._up: dict[Replica, asyncio.Future[RunError]] = {}
        self._homes: dict[int, Replica] = {}
        self._last_trouble = RunError("")
        for replica in replicas:
            self._admit(replica)
        self._watches = [asyncio.create_task(self._watch(replica)) for replica in replicas]

    @property
    def up(self) -> list[Replica]:
        return list(self._up)

    async def send(self, group: int, ask: Callable[[Replica], Awaitable[T]]) -> T:
        for tries in range(MAX_TRIES):
            replica = await self._home_of(group)
            asking, outage = asyncio.ensure_future(ask(replica)), self._up[replica]
            either: list[asyncio.Future[Any]] = [asking, outage]
            replica.open_requests += 1
            try:
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if asking.done():
                    return asking.result()
                trouble = outage.result()
            except Unavailable as error:
                trouble = error
            finally:
                replica.open_requests -= 1
                asking.cancel()
            if not outage.done():
                await self._check(replica)
            await asyncio.sleep(RETRY_SECONDS * tries)
        raise _given_up(f"A request failed {MAX_TRIES} times.", trouble)

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)

    async def _home_of(self, group: int) -> Replica:
        """A group stays where its prefixes are cached. A new one goes to the least busy."""
        given_up = time.monotonic() + OUTAGE_SECONDS
        while not self._up:
            if time.monotonic() > given_up:
                cause = f"No sampler has answered for {OUTAGE_SECONDS:g} s."
                raise _given_up(cause, self._last_trouble)
            self._on_wait()
            await asyncio.sleep(RETRY_SECONDS)
        if self._homes.get(group) not in self._up:
            self._homes[group] = min(self._up, key=lambda replica: replica.open_requests)
            if len(self._homes) > _REMEMBERED_GROUPS:
                del self._homes[next(iter(self._homes))]
        return self._homes[group]

    async def _watch(self, replica: Replica) -> None:
        """A reply may take any time, so only a check can tell that a server hangs."""
        while True:
            while outage := self._up.get(replica):
                if not (await asyncio.wait([outage], timeout=CHECK_SECONDS))[0]:
                    await self._check(replica)
            while replica not in self._up:
                await asyncio.sleep(RETRY_SECONDS)
                try:
                    await replica.connect()
                    self._admit(replica)
                except RunError as trouble:
                    self._last_trouble = trouble
            self._say(f"The sampler at {replica.url} is back.")

    def _admit(self, replica: Replica) -> None:
        self._up[replica] = asyncio.get_running_loop().create_future()

    async def _check(self, replica: Replica) -> None:
        outage = self._up.get(replica)
        try:
            await replica.check()
        except RunError as trouble:
            if outage and not outage.done():
                del self._up[replica]
                outage.set_result(trouble)
                self._last_trouble = trouble
                plan = "Going on without it." if self._up else "Waiting for it."
                self._say(f"warning: {trouble.cause} {plan}")


def _given_up(cause: str, last: RunError) -> RunError:
    return RunError(f"{cause} {last.cause}", key=last.key, mend=last.mend, detail=last.detail)
