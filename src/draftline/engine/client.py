"""Requests to OpenAI-compatible servers: someone's, with our policy for deadlines and retries, and our own.

The API key appears in no message, and redirects are not followed, since that could hand the key to another address.
"""

import email.utils
import http.client
import json
import math
import os
import random
import ssl
import threading
import time
import urllib.parse
from contextlib import closing
from typing import Any, NamedTuple

import httpx

from draftline.engine.protocol import read_token_ids
from draftline.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
_ATTEMPTS = 6
_ATTEMPTS_WHEN_BUSY = 30  # 429 is a working server's way of setting the pace
_FIRST_DELAY = 0.5  # seconds, doubled with each attempt
_MAX_DELAY = 30.0
_MAX_RETRY_AFTER = 3600.0
_MAX_GET_SECONDS = 10.0
_MAX_REPLY_BYTES = 256 << 20
_MAX_QUOTED_CHARACTERS = 300
_BUSY = 429
_TRANSIENT_CLIENT_ERRORS = (408, 409, 425, _BUSY)

# The caller decides how many requests are under way. Idle connections are not kept: the pool goes through them all
# at each request, and one that the server has just closed would fail a request that may be sent only once.
_CONNECTIONS = httpx.Limits(max_connections=None, max_keepalive_connections=0)


class Rejected(Exception):
    """The server will not take this request, however often it is sent."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class Unavailable(Exception):
    """Every attempt failed. `status` is that of the last one, or None if it got no readable reply."""

    def __init__(self, status: int | None, text: str) -> None:
        if status is not None:
            text = f"HTTP {status}: {text}"
        super().__init__(text)
        self.status = status


class _Failure(NamedTuple):
    """One attempt that gave no result."""

    problem: str  # safe to show
    status: int | None = None
    retry_after: float | None = None  # seconds


def base_url(server: str, flag: str = "--server") -> str:
    """The API's root. `http://host:8000`, `.../v1` and `.../v1/chat/completions` all mean the same."""
    try:
        parts = urllib.parse.urlsplit(server.strip())
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not server.isascii():
        raise InputError(f"{flag} is not a URL. Give one such as http://localhost:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise InputError(f"{flag} holds a password or a query. Give the bare URL, and put the key in {KEY_VARIABLE}.")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path or '/v1'}"


class Client:
    """A client for one server, which many threads may share. When the server asks one of them to wait, all do.

    `timeout` is in seconds, for one whole reply. `flag` is the option that gave the URL, for messages.
    """

    def __init__(self, server: str, timeout: float, flag: str = "--server") -> None:
        self.url = base_url(server, flag)
        self.timeout = timeout
        self.flag = flag
        self.closed = threading.Event()
        self._key = _read_key()
        self._http = _open_http(self._key)
        self._paused_until = 0.0

    def close(self) -> None:
        """End every wait, and send nothing more."""
        self.closed.set()
        self._http.close()

    def request(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        attempts: int = _ATTEMPTS,
        attempts_when_busy: int = _ATTEMPTS_WHEN_BUSY,
    ) -> dict[str, Any]:
        """POST `body`, or GET if there is none, and return the JSON reply.

        Raises `Rejected` or `Unavailable` for this request, and `InputError` where no request could succeed.
        """
        num_failed = 0
        num_busy = 0
        while not self.closed.is_set():
            pause = self._paused_until - time.monotonic()
            if pause > 0:
                self.closed.wait(pause)
                continue
            outcome = self._attempt(path, body)
            if not isinstance(outcome, _Failure):
                return outcome
            self._raise_if_permanent(outcome)
            if outcome.status == _BUSY:
                num_busy += 1
            else:
                num_failed += 1
            if num_failed >= attempts or num_busy >= attempts_when_busy:
                raise Unavailable(outcome.status, outcome.problem)
            self._back_off(outcome, num_failed + num_busy)
        raise Unavailable(None, "the job has ended")

    def list_models(self) -> dict[str, dict[str, Any]]:
        """The server's models, by name. This is also the check that a server is there."""
        try:
            entries = self.request("/models", attempts=3).get("data")
        except Rejected:
            return {}
        except Unavailable as error:
            if error.status is not None:  # something is there, and the list is only a convenience
                return {}
            raise InputError(f"Cannot reach {self.url}: {error}. Check {self.flag}, and that it is up.") from error
        if not isinstance(entries, list):
            return {}
        return {str(entry["id"]): entry for entry in entries if isinstance(entry, dict) and "id" in entry}

    def _attempt(self, path: str, body: dict[str, Any] | None) -> dict[str, Any] | _Failure:
        """Send the request once."""
        try:
            response, content = self._send(path, body)
            if response.status_code == 200:
                reply = json.loads(content)
                if isinstance(reply, dict) and not reply.get("error"):
                    return reply
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            return _Failure(self._quote(str(error)))
        problem = self._quote(content.decode(errors="replace"))
        retry_after = _parse_retry_after(response.headers.get("Retry-After"))
        return _Failure(problem, response.status_code, retry_after)

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[httpx.Response, bytes]:
        """The response and its content. httpx times each read alone, which would let a trickle go on for ever."""
        if body is None:
            method = "GET"
            payload = None
            timeout = min(self.timeout, _MAX_GET_SECONDS)
        else:
            method = "POST"
            payload = json.dumps(body, default=str)  # a record may hold dates, which `json=` would refuse
            timeout = self.timeout
        deadline = time.monotonic() + timeout
        content = bytearray()
        with self._http.stream(method, self.url + path, content=payload, timeout=timeout) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("timed out")
                if len(content) > _MAX_REPLY_BYTES:
                    raise httpx.ReadError("the reply is too large")
        return response, bytes(content)

    def _raise_if_permanent(self, failure: _Failure) -> None:
        """Raise where another attempt would fail in the same way."""
        status = failure.status
        if status is None:
            return
        if status in (401, 403):
            remedy = f"Put its key in {KEY_VARIABLE}."
            if self._key:
                remedy = f"Check {KEY_VARIABLE}."
            raise InputError(f"The server at {self.url} refused access (HTTP {status}). {remedy}")
        if 300 <= status < 400:
            raise InputError(f"The server at {self.url} redirects elsewhere (HTTP {status}). Give the final URL.")
        if 400 <= status < 500 and status not in _TRANSIENT_CLIENT_ERRORS:
            raise Rejected(status, failure.problem)

    def _back_off(self, failure: _Failure, num_attempts: int) -> None:
        """Wait for as long as the server asked, or else exponentially longer, with jitter."""
        if failure.retry_after:
            self._paused_until = max(self._paused_until, time.monotonic() + failure.retry_after)
            return
        delay = min(_MAX_DELAY, _FIRST_DELAY * 2 ** (num_attempts - 1))
        self.closed.wait(delay * random.uniform(0.5, 1))

    def _quote(self, text: str) -> str:
        """A server's words on one short line, without the key: servers echo what they were sent."""
        if self._key:
            escaped_key = json.dumps(self._key)[1:-1]
            text = text.replace(self._key, "[key]").replace(escaped_key, "[key]")
        return _one_short_line(text)


class LoopbackClient:
    """A client for a server that we started, which thousands of threads may share.

    It uses no proxy and never retries. Each request has its own connection, since httpx's pool goes through all of
    its connections at every request. Failures are `Rejected` (HTTP 4xx) or `Unavailable`.
    """

    def __init__(self, url: str, key: str, timeout: float | None = None) -> None:
        """`url` has no path. Without a `timeout` in seconds, a request waits for as long as the server lives."""
        self._address = urllib.parse.urlsplit(url).netloc
        self._headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}", "Connection": "close"}
        self._timeout = timeout

    def complete(self, body: dict[str, Any]) -> list[int]:
        """Send a `completion_request`, and return the answer's tokens, with the stop token if it reached one."""
        content = self.send("/v1/completions", body)
        try:
            choice = json.loads(content)["choices"][0]
            tokens = read_token_ids(choice)
            finish_reason = choice["finish_reason"]
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise Unavailable(None, "the reply is not a completion") from error
        if finish_reason not in ("stop", "length"):  # a server that is shutting down sends half an answer as "abort"
            raise Unavailable(None, f"finish_reason is {finish_reason}")
        if not tokens:
            raise Unavailable(None, "the reply has no token ids")
        return tokens

    def send(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        """POST `body`, or GET if there is none, and return the reply's content. `path` is whole, as in /v1/models."""
        try:
            with closing(http.client.HTTPConnection(self._address, timeout=self._timeout)) as connection:
                if body is None:
                    connection.request("GET", path, headers=self._headers)
                else:
                    connection.request("POST", path, json.dumps(body).encode(), self._headers)
                response = connection.getresponse()
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Unavailable(None, str(error)) from error
        if response.status == 200:
            return content
        problem = _one_short_line(content.decode(errors="replace"))
        if 400 <= response.status < 500:
            raise Rejected(response.status, problem)
        raise Unavailable(response.status, problem)


def _one_short_line(text: str) -> str:
    return " ".join(text.split())[:_MAX_QUOTED_CHARACTERS]


def _read_key() -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
    return key


def _open_http(key: str) -> httpx.Client:
    """An HTTP client that trusts the system's certificates and follows the environment's proxy variables."""
    headers = {"Content-Type": "application/json", "User-Agent": "draftline"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    certificates = ssl.create_default_context()
    try:
        return httpx.Client(headers=headers, limits=_CONNECTIONS, verify=certificates, follow_redirects=False)
    except (ImportError, ValueError, httpx.InvalidURL):
        # The error is not quoted, since a proxy's URL may hold a password.
        raise InputError(
            "The proxy settings cannot be used. Correct or unset ALL_PROXY, HTTP_PROXY, HTTPS_PROXY and NO_PROXY, "
            "in lower case too. A socks5:// proxy needs `pip install 'httpx[socks]'`."
        ) from None


def _parse_retry_after(header: str | None) -> float | None:
    """The seconds to wait, from a Retry-After header, which is a number of seconds or a date."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        if date is None:
            return None
        seconds = email.utils.mktime_tz(date) - time.time()
    if math.isnan(seconds):
        return None
    return min(max(seconds, 0), _MAX_RETRY_AFTER)
