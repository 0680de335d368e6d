"""One request to an OpenAI-style chat endpoint, and what its failures mean."""

import asyncio
import json
import os
import re
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from burnish.errors import InputError, shorten

MAX_RESPONSE_BYTES = 4_000_000

_URL_VARIABLE, _KEY_VARIABLE = "OPENAI_BASE_URL", "OPENAI_API_KEY"
_URL_FORM = f'Pass base_url="https://HOST/v1" to judge(), or set {_URL_VARIABLE}.'


class Refused(Exception):
    """A failure that another try would repeat."""


class TryAgain(Exception):
    """A failure that may pass. `wait` is the seconds that the server asked for."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


@dataclass(frozen=True)
class Endpoint:
    url: str = field(repr=False)  # its query may hold a key
    key: str = field(repr=False)
    key_variable: str | None

    @classmethod
    def find(cls, base_url: str | None, key_variable: str | None) -> "Endpoint":
        if base_url is None:
            base_url = os.environ.get(_URL_VARIABLE, "")
            # The usual key goes only to the usual address, never to one that it was not meant for.
            if key_variable is None and os.environ.get(_KEY_VARIABLE):
                key_variable = _KEY_VARIABLE
        url = _chat_url(base_url)
        return cls(url, "" if key_variable is None else _read_key(key_variable), key_variable)

    def __str__(self) -> str:
        return self.url.partition("?")[0]

    async def complete(self, request: Mapping[str, Any], timeout: float) -> str:
        """The text of a finished reply."""
        status, body = await self.exchange(request, timeout)
        if status != 200:
            raise Refused(self._explain(status, body))
        return self._reply_in(body)

    async def exchange(self, request: Mapping[str, Any] | None, timeout: float) -> tuple[int, str]:
        """A status that another try would not change, and its body. No request makes it a GET."""
        import httpx2

        try:
            async with asyncio.timeout(timeout):  # httpx2's own restarts with every byte
                status, retry_after, body = await self._send(request)
        except TimeoutError:
            raise TryAgain(f"It did not answer in {timeout:.3g} s.") from None
        except httpx2.RequestError as error:
            why = self.quote(str(error) or type(error).__name__)
            raise TryAgain(f"The connection failed: {why}.") from None
        if status in (408, 429) or status >= 500:
            raise TryAgain(self._explain(status, body), _seconds(retry_after))
        return status, body

    def quote(self, text: str) -> str:
        """A server's words, fit for a message. Some servers repeat the key."""
        return repr(shorten(text.replace(self.key, "[key]") if self.key else text, 200))

    async def _send(self, request: Mapping[str, Any] | None) -> tuple[int, str, str]:
        import httpx2

        headers = {"Content-Type": "application/json"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        method, content = ("GET", None) if request is None else ("POST", json.dumps(request))
        # A client for each request, since a reward has no moment at which to close a shared one.
        async with (
            httpx2.AsyncClient(headers=headers, timeout=None, verify=_certificates()) as client,
            client.stream(method, self.url, content=content) as response,
        ):
            body = bytearray()
            async for chunk in response.aiter_bytes():
                body += chunk
                if len(body) > MAX_RESPONSE_BYTES:
                    raise Refused(f"Its response is over {MAX_RESPONSE_BYTES:,} bytes.")
        retry_after = response.headers.get("Retry-After", "")
        return response.status_code, retry_after, body.decode(errors="replace")

    def _reply_in(self, body: str) -> str:
        try:
            choice = json.loads(body)["choices"][0]
            text = choice["message"].get("content")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise TryAgain(f"It sent no chat completion: {self.complaint(body)}.") from None
        if choice.get("finish_reason") == "length":  # a "1" may be the start of "10"
            raise TryAgain("Its reply was cut off. Raise its token limit in `options`.")
        return text if isinstance(text, str) else ""

    def _explain(self, status: int, body: str) -> str:
        if status == 401:  # not quoted, since the body often spells out part of the key
            if self.key_variable:
                return f"It refused the key in {self.key_variable} (HTTP 401)."
            return 'It wants a key (HTTP 401). Name its variable with api_key_env="…".'
        if 300 <= status < 400:
            return f"It redirects (HTTP {status}). Give the final address as base_url."
        mend = " Check `model`, and `base_url`, which usually ends in /v1." if status == 404 else ""
        return f"It answered HTTP {status}: {self.complaint(body)}.{mend}"

    def complaint(self, body: str) -> str:
        try:
            said = json.loads(body)
        except (ValueError, RecursionError):
            said = body
        for key in ("error", "message"):
            said = said.get(key, said) if isinstance(said, dict) else said
        return self.quote(str(said))


def _chat_url(base_url: object) -> str:
    """The address is never shown here, since a malformed one may hold a password."""
    if not base_url:
        raise InputError("The judge has no address.", where="judge()", mend=_URL_FORM)
    try:
        parts = urlsplit(str(base_url).strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError("The judge's address is not a URL.", where="judge()", mend=_URL_FORM)
    if "@" in parts.netloc:
        raise InputError(
            "The judge's address holds a user name or password.",
            where="judge()",
            mend="Put the key in an environment variable, and name that with api_key_env.",
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return parts._replace(path=f"{path}/chat/completions", fragment="").geturl()


def _read_key(variable: object) -> str:
    key = os.environ.get(str(variable), "").strip()
    if re.fullmatch(r"[!-~]+", key):
        return key
    if key:
        cause, mend = f"{variable} holds spaces or characters that no key has.", "Set it again."
    elif re.fullmatch(r"[A-Z][A-Z_\d]*", str(variable)):
        cause, mend = f"{variable} is not set.", "Export it, with the judge's key as its value."
    else:  # not shown: it may be the key itself
        cause, mend = "api_key_env names no variable that is set.", "Give the name, not the key."
    raise InputError(cause, where="judge()", mend=mend)


def _seconds(retry_after: str) -> float:
    """The header is a number of seconds or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", retry_after):
        return float(retry_after)
    try:
        date = parsedate_tz(retry_after)
        return max(0.0, mktime_tz(date) - time.time()) if date else 0.0
    except (ValueError, OverflowError):
        return 0.0


@cache
def _certificates() -> ssl.SSLContext:
    """Loading them is most of the cost of a new client."""
    import httpx2

    return httpx2.create_ssl_context()
