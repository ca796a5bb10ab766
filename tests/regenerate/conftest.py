import threading

import pytest

from draftline.regenerate import client
from tests.regenerate.mock import Mock


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_DELAY", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Mock() as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.released.set()
        mock.shutdown()
