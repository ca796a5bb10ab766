"""Requests to an OpenAI-compatible server, with deadlines and retries. The key appears in no message."""

import email.utils
import http.client
import json
import math
import os
import random
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from draftline.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
_ATTEMPTS = 6
_ATTEMPTS_WHEN_BUSY = 30  # 429 is a working server's way of setting the pace
_FIRST_DELAY = 0.5
_LONGEST_DELAY = 30.0
_LONGEST_RETRY_AFTER = 3600.0
_MOST_BYTES = 256 << 20


class Rejected(Exception):
    """The server will not take this request, however often it is sent."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class Unavailable(Exception):
    """Every attempt failed."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would hand the key to another address."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


def base_url(server: str, flag: str = "--server") -> str:
    """`http://host:8000`, `.../v1` and `.../v1/chat/completions` all mean the same."""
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
    """May be used by many threads. When the server asks one of them to wait, all do."""

    def __init__(self, server: str, timeout: float, flag: str = "--server") -> None:
        self.url, self.timeout, self.flag = base_url(server, flag), timeout, flag
        self.closed = threading.Event()
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that no key has. Set it again.")
        self._opener = urllib.request.build_opener(_NoRedirects)
        self._quiet_until = 0.0

    def request(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        attempts: int = _ATTEMPTS,
        attempts_when_busy: int = _ATTEMPTS_WHEN_BUSY,
    ) -> dict[str, Any]:
        failures = refusals = 0
        while not self.closed.is_set():
            if (pause := self._quiet_until - time.monotonic()) > 0:
                self.closed.wait(pause)
                continue
            try:
                status, retry_after, content = self._send(path, body)
                if status == 200 and isinstance(reply := json.loads(content), dict) and not reply.get("error"):
                    return reply
                problem = self._quote(content.decode(errors="replace"))
            except (OSError, http.client.HTTPException, ValueError) as error:
                status, retry_after, problem = 0, None, self._quote(str(getattr(error, "reason", error)))
            self._check_status(status, problem)
            refusals, failures = refusals + (status == 429), failures + (status != 429)
            if failures >= attempts or refusals >= attempts_when_busy:
                raise Unavailable(f"HTTP {status}: {problem}" if status else problem)
            delay = min(_LONGEST_DELAY, _FIRST_DELAY * 2 ** (failures + refusals - 1)) * random.uniform(0.5, 1)
            if retry_after is not None:
                self._quiet_until = max(self._quiet_until, time.monotonic() + retry_after)
            self.closed.wait(retry_after or delay)
        raise Unavailable("the job has ended")

    def list_models(self) -> dict[str, dict[str, Any]]:
        """By name. This is also the check that a server is there."""
        try:
            entries = self.request("/models", attempts=3).get("data")
        except Rejected:
            return {}
        except Unavailable as error:
            if str(error).startswith("HTTP"):  # something is there, and the list is only a convenience
                return {}
            raise InputError(f"Cannot reach {self.url}: {error}. Check {self.flag}, and that it is up.") from error
        entries = entries if isinstance(entries, list) else []
        return {str(entry["id"]): entry for entry in entries if isinstance(entry, dict) and "id" in entry}

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, float | None, bytes]:
        headers = {"Content-Type": "application/json", "User-Agent": "draftline"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        data = None if body is None else json.dumps(body, default=str).encode()
        timeout = self.timeout if body else min(self.timeout, 10)
        deadline = time.monotonic() + timeout
        try:
            response = self._opener.open(urllib.request.Request(self.url + path, data, headers), timeout=timeout)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            content = bytearray()
            while piece := response.read1(1 << 16):  # the socket's timeout alone would let a trickle go on for ever
                content += piece
                if time.monotonic() > deadline or len(content) > _MOST_BYTES:
                    raise TimeoutError("timed out")
            return response.status, _seconds_to_wait(response.headers.get("Retry-After")), bytes(content)

    def _check_status(self, status: int, problem: str) -> None:
        if status in (401, 403):
            remedy = f"Check {KEY_VARIABLE}." if self._key else f"Put its key in {KEY_VARIABLE}."
            raise InputError(f"The server at {self.url} refused access (HTTP {status}). {remedy}")
        if 300 <= status < 400:
            raise InputError(f"The server at {self.url} redirects elsewhere (HTTP {status}). Give the final URL.")
        if 400 <= status < 500 and status not in (408, 409, 425, 429):
            raise Rejected(status, problem)

    def _quote(self, text: str) -> str:
        """Servers echo what they were sent."""
        for spelling in (self._key, json.dumps(self._key)[1:-1]) if self._key else ():
            text = text.replace(spelling, "[key]")
        return " ".join(text.split())[:300]


def _seconds_to_wait(header: str | None) -> float | None:
    """Retry-After is a number of seconds or a date."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
    return None if math.isnan(seconds) else min(max(seconds, 0), _LONGEST_RETRY_AFTER)
