"""Calls the team server, and turns its refusals back into Burnish's errors."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlsplit

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError

from burnish.client.login import LOCAL, SERVER_VARIABLE, Login
from burnish.client.wire import Caller, Failure
from burnish.errors import BurnishError, InputError, RunError, shorten
from burnish.invocation import command
from burnish.openai_api.guards import is_loopback
from burnish.training.progress import Say

T = TypeVar("T")

PATIENT = httpx2.Timeout(None, connect=10)  # for what waits on a run or a model
_TIMEOUT = httpx2.Timeout(120, connect=10)
_RETRY_SECONDS = 1.0
_NAMES = "Use up to 64 letters, digits, dots, dashes and underscores, from a letter or a digit."


class Unreachable(RunError):
    """What was asked may or may not have happened."""


class Connection:
    def __init__(self, login: Login) -> None:
        self.url = login.url
        self._http = httpx2.Client(
            base_url=login.url,
            headers={"Authorization": f"Bearer {login.key}"},
            timeout=_TIMEOUT,
            trust_env=not is_loopback(urlsplit(login.url).hostname or ""),
            verify=login.url.startswith("https"),  # certificates are slow to load
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """A request that the server would refuse fails as it is built, and is explained here."""
        self._http.close()
        if isinstance(error, ValidationError):
            problem = error.errors()[0]  # without its value, which may be a secret
            field = shorten(".".join(map(str, problem["loc"])), 200)
            mend = _NAMES if problem["type"] == "string_pattern_mismatch" else f"{problem['msg']}."
            raise InputError(f"The server would not take this {field}.", mend=mend) from None

    @cached_property
    def caller(self) -> Caller:
        return self.call("GET", "/api/me", Caller)

    def call(
        self, method: str, path: str, kind: type[T], body: BaseModel | None = None, **options: Any
    ) -> T:
        if body is not None:
            options |= {"content": _encoded(body), "headers": {"Content-Type": "application/json"}}
        with self.stream(method, path, **options) as response:
            return self.parsed(kind, response.read())

    def persist(self, path: str, kind: type[T], say: Say, **params: Any) -> T:
        """Gets it, however long the server is away."""
        was_away = False
        while True:
            try:
                found = self.call("GET", path, kind, params=params)
                break
            except Unreachable as error:
                if not was_away:
                    say(f"warning: {error.cause} Its jobs go on without it. Waiting…")
                was_away = True
                time.sleep(_RETRY_SECONDS)
        if was_away:
            say("The server is back.")
        return found

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise self._unreachable(str(error) or type(error).__name__) from None

    def parsed(self, kind: type[T], data: Any) -> T:
        """From JSON, or from the values that it stands for."""
        try:
            value = json.loads(data) if isinstance(data, bytes | str) else data
            return TypeAdapter(kind).validate_python(value)
        except ValueError:
            raise self._stranger("its answer cannot be read") from None

    def _refusal(self, response: httpx2.Response) -> BurnishError:
        status = response.status_code
        with suppress(ValueError, LookupError, TypeError):
            error = json.loads(response.read())["error"]
            if status == 401:
                mend = f"Ask an admin for another, and run `{command('login', self.url)}`."
                return InputError("The key is wrong, or was revoked.", where=self.url, mend=mend)
            if "failure" in error:
                return placed_there(Failure.model_validate(error["failure"]).error())
            return (InputError if status < 500 else RunError)(error["message"], where=self.url)
        if status in (502, 503, 504):  # from a proxy
            return self._unreachable(f"status {status}")
        if status == 413:
            return InputError("A proxy refused the upload as too large.", where=self.url)
        moved = response.headers.get("location")
        return self._stranger(f"it points to {shorten(moved)}" if moved else f"status {status}")

    def _unreachable(self, reason: str) -> Unreachable:
        return Unreachable(
            f"The server at {self.url} does not answer: {shorten(reason).rstrip('.')}.",
            mend=f"Try again. To work on this machine, set {SERVER_VARIABLE}={LOCAL}, or put "
            "--local before the command's name.",
        )

    def _stranger(self, reason: str) -> InputError:
        cause = f"{self.url} does not answer as this version's team server does: {reason}."
        return InputError(cause, mend="Check the address, and that both have the same Burnish.")


def is_exposed(url: str) -> bool:
    """Whether what is sent there crosses a network in the clear."""
    return url.startswith("http:") and not is_loopback(urlsplit(url).hostname or "")


def placed_there(error: BurnishError) -> BurnishError:
    """So that nobody looks for the server's path on this machine."""
    if error.where.startswith("/"):
        error.where += ", on the server"
    return error


def route(*parts: str) -> str:
    """Each part stays one segment, whatever it holds."""
    return "/api/" + "/".join(
        quote(p, safe="", errors="replace").replace(".", "%2E") for p in parts
    )


def _encoded(body: BaseModel) -> bytes:
    try:
        return json.dumps(body.model_dump(), default=str, allow_nan=False).encode()
    except ValueError:
        raise InputError("A server takes no nan or inf.", mend="Use a finite number.") from None
