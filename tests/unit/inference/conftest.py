import pytest

from ttme.inference import endpoint


@pytest.fixture(autouse=True)
def minimal_backoff(monkeypatch):
    monkeypatch.setattr(endpoint, "MIN_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(endpoint, "MAX_BACKOFF_SECONDS", 0.01)


@pytest.fixture
def chat_server(chat_server):
    chat_server.generate_answer = lambda prompt, rng: "ok"
    return chat_server
