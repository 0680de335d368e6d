"""Connects a run to the servers of its [sampler], and lets go of them afterwards."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from burnish.config.schema import SAMPLER_KEY
from burnish.config.servers import key_in
from burnish.errors import RunError
from burnish.learner.learner import Learner
from burnish.sampler.remote import wire
from burnish.sampler.remote.client import Ask, RemoteSampler
from burnish.sampler.remote.fleet import Fleet
from burnish.sampler.remote.places import Address, OwnServer
from burnish.sampler.remote.replica import Place, Replica, Unavailable
from burnish.sampler.remote.versions import Versions
from burnish.training.plan import Plan
from burnish.training.probe import Probe
from burnish.training.progress import Say

PUBLISHED_FOLDER = "published"


@asynccontextmanager
async def remote_sampler(
    plan: Plan, learner: Learner, attempt: int, say: Say, on_progress: Callable[[], None]
) -> AsyncIterator[RemoteSampler]:
    """Every replica that it uses has passed the probe."""
    folder = plan.job.run.path.resolve() / PUBLISHED_FOLDER
    if folder.is_symlink():
        raise RunError(
            "The folder for adapter versions is a link, and Burnish deletes nothing through one.",
            where=str(folder),
            mend="Remove the link. To use a shared disk, keep the whole run there.",
        )
    async with AsyncExitStack() as stack:
        replicas = [Replica(place) for place in _places(plan, folder, attempt, stack)]
        for replica in replicas:
            stack.push_async_callback(replica.close)
        replicas = await _reachable(replicas, say)
        fleet = Fleet(replicas, say, on_progress)

        async def unload(name: str) -> None:
            await asyncio.gather(*(replica.unload(name) for replica in fleet.up))

        versions = Versions(folder, lambda one, to: one.save(to, plan.model.source), unload)
        stack.push_async_callback(versions.withdraw_all)
        stack.push_async_callback(fleet.close)
        await versions.withdraw_all()
        tokenizer, vocabulary = plan.template.tokenizer, plan.model.shape.vocabulary
        sampler = RemoteSampler(fleet.send, versions, tokenizer, vocabulary, on_progress)
        probe = Probe(plan, learner)
        for replica in replicas:
            say(await probe.check(replica, replace(sampler, send=partial(_send_to, replica))))
        yield sampler


def _places(plan: Plan, folder: Path, attempt: int, stack: AsyncExitStack) -> Iterator[Place]:
    config = plan.config
    assert config.sampler
    yield from (Address(url, key_in(SAMPLER_KEY)) for url in config.sampler.url)
    for number, device in enumerate(config.sampler.devices, 1):
        compute = {"device": device, "backend": config.compute.backend}
        compute |= {"quantization": bits} if (bits := config.compute.quantization) else {}
        if device.partition(":")[0] == config.compute.device.partition(":")[0]:
            compute |= {"dtype": config.compute.dtype, "kernel": config.compute.kernel}
        arguments = [
            f"--adapters={folder}",
            f"--max-context-tokens={plan.context}",  # it plans memory for that length
            *(f"--set=compute.{key}={value}" for key, value in compute.items()),
            *([f"--revision={config.revision}"] if config.revision else []),
            *(["--trust-remote-code"] if config.trust_remote_code else []),
            config.model,
        ]
        server = OwnServer(
            arguments, plan.job.run.attempt_folder(attempt) / f"sampler-{number}.txt"
        )
        stack.callback(server.stop)
        yield server


async def _reachable(replicas: list[Replica], say: Say) -> list[Replica]:
    """One that cannot be probed now is not used in this attempt."""
    outcomes = await asyncio.gather(*(one.connect() for one in replicas), return_exceptions=True)
    found, troubles = [], []
    for replica, outcome in zip(replicas, outcomes, strict=True):
        if isinstance(outcome, Unavailable):
            troubles.append(outcome)
        elif outcome:
            raise outcome
        else:
            found.append(replica)
    if not found:
        raise troubles[0]
    for trouble in troubles:
        say(f"warning: {trouble.cause} It is left out.")
    return found


async def _send_to(replica: Replica, group: int, ask: Ask) -> list[wire.Drawn]:
    return await ask(replica)
