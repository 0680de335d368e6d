"""Notices an episode that waits for its agent without `await`, so that no reply can come."""

import asyncio
import sys
import threading
import traceback

from burnish.envs.workers.clock import current_account

ADVICE = (
    "run() blocks its event loop while the agent waits for the model, so no reply can come. Use "
    "AsyncOpenAI, `await asyncio.to_thread(agent, …)` or asyncio.create_subprocess_exec."
)
# (module, function), of which one is on the stack of code that waits for an agent.
_WAITS = {
    ("httpcore._sync.http11", "handle_request"),
    ("httpcore2._sync.http11", "handle_request"),
    ("http.client", "getresponse"),
    ("subprocess", "wait"),
    ("subprocess", "communicate"),
    ("threading", "join"),
    ("concurrent.futures._base", "result"),
}


class EpisodeLoop:
    """Made in an episode, and asked from another thread."""

    def __init__(self) -> None:
        self.loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._task, self._account = asyncio.current_task(), current_account.get()

    def is_stuck(self) -> bool:
        """A neighbour that blocks the loop only delays the reply."""
        running = asyncio.current_task(self.loop)
        if running is not self._task and not (self._account and running in self._account.tasks):
            return False
        top = sys._current_frames().get(self._thread)
        frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
        places = {(frame.f_globals.get("__name__"), frame.f_code.co_name) for frame in frames}
        return bool(places & _WAITS) and asyncio.current_task(self.loop) is running
