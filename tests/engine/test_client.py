import datetime
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from draftline.engine import client
from draftline.engine.client import Client, Unavailable
from draftline.errors import InputError
from tests.data.chats import user
from tests.mock_server import Mock, completion


def ask(requests, prompt="a", **body):
    return requests.request("/chat/completions", {"messages": [user(prompt)], **body}, attempts=1)


@pytest.fixture
def requests(server):
    with closing(Client(server.url, 60)) as opened:
        yield opened


def test_the_client_does_not_cap_the_requests_under_way(server, requests):
    """httpx would stop at 100."""
    together = threading.Barrier(120, timeout=20)

    def behave(handler, prompt, attempt):
        together.wait()

    server.behave = behave
    with ThreadPoolExecutor(120) as pool:
        replies = list(pool.map(lambda number: ask(requests, str(number)), range(120)))
    assert replies == [completion(f"re: {number}") for number in range(120)]


def test_a_redirect_is_not_followed(server, requests):
    with Mock() as elsewhere:
        location = {"Location": f"{elsewhere.url}/v1/chat/completions"}
        server.behave = lambda handler, prompt, attempt: handler.reply(307, {}, location)
        with pytest.raises(InputError, match="redirects elsewhere"):
            ask(requests)
    assert not elsewhere.bodies


def test_a_reply_that_is_too_large_is_not_read(server, requests, monkeypatch):
    monkeypatch.setattr(client, "_MAX_REPLY_BYTES", 1000)
    with pytest.raises(Unavailable, match="too large"):
        ask(requests, "a" * 1000)


def test_values_that_json_lacks_are_sent_as_text(server, requests):
    ask(requests, today=datetime.date(2020, 1, 2))
    assert server.bodies[0]["today"] == "2020-01-02"


def test_a_proxy_that_cannot_be_used_is_named_without_its_password(server, monkeypatch):
    monkeypatch.setenv("all_proxy", f"gopher://me:made-up@127.0.0.1:{server.server_port}")
    with pytest.raises(InputError, match="unset ALL_PROXY") as refusal:
        Client(server.url, 60)
    assert "made-up" not in str(refusal.value)
