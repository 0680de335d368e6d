"""Asks many rows at once, and writes their replies in order."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from burnish.api.prediction.output import PredictionFile
from burnish.api.prediction.rows import Row
from burnish.errors import InputError, Unscored
from burnish.runs.folder import Record
from burnish.training.schedule import derive_seed

if TYPE_CHECKING:
    from burnish.training.rollouts import Player

# Rows that are asked and not yet written: enough to keep a batch full behind one long reply.
ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 512, 200_000_000
_NO_REPLY = dict.fromkeys(("output", "thinking", "tool_calls", "finish_reason"))


async def answer_all(
    player: "Player", rows: Iterable[Row], seed: int, out: PredictionFile, tell: Callable[[], None]
) -> None:
    asked: deque[tuple[asyncio.Task[Record], int]] = deque()
    held = 0

    async def write_the_oldest() -> int:
        answer, characters = asked[0]
        out.append(await answer)
        asked.popleft()
        tell()
        return characters

    try:
        for number, row in enumerate(rows, out.rows):
            answer = asyncio.create_task(_answer(player, row, derive_seed(seed, number)))
            asked.append((answer, row.characters))
            held += asked[-1][1]
            while len(asked) >= ROWS_AT_ONCE or held > _CHARACTERS_AT_ONCE:
                held -= await write_the_oldest()
        while asked:
            await write_the_oldest()
    finally:
        for answer, _ in asked:
            answer.cancel()
        await asyncio.gather(*(answer for answer, _ in asked), return_exceptions=True)


async def _answer(player: "Player", row: Row, seed: int) -> Record:
    from burnish.training.rollouts import RecordingPolicy

    record, policy = {"id": row.id, "input": row.input} | _NO_REPLY, RecordingPolicy(player, seed)
    if isinstance(row.question, InputError):
        return record | {"error": row.question.cause}
    try:
        reply = await policy.answer(row.question)
    except Unscored as reason:
        return record | {"error": str(reason)}
    if policy.cap:
        return record | {"error": f"The prompt fills {policy.cap}."}
    return record | {
        "output": reply.text,
        "thinking": reply.thinking,
        "tool_calls": [asdict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "error": None,
    }
