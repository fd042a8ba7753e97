"""Selection of an RL arm's back end, and validation of the training settings."""

import pytest

from ttme.config.resolution import resolve_settings
from ttme.config.study_file import locate_study, read_study
from ttme.exceptions import UsageError

URL = "http://127.0.0.1:9"  # only parsed: these tests send no request

pytestmark = pytest.mark.usefixtures("remove_credentials")


def resolve_ttt_settings(overrides):
    return resolve_settings([("test", {"framework": "tttdiscover", "arm": "ttt"} | overrides)])


@pytest.mark.parametrize(
    ("variable", "overrides", "expected"),
    [
        (None, {}, "local"),
        ("TINKER_API_KEY", {}, "tinker"),
        ("TINKER_BASE_URL", {}, "tinker"),
        ("TINKER_API_KEY", {"endpoint": URL}, "local"),
        ("TINKER_API_KEY", {"training.backend": "local"}, "local"),
        (None, {"training.url": URL}, "tinker"),
    ],
)
def test_back_end_follows_credentials_and_urls(variable, overrides, expected, monkeypatch):
    if variable:
        monkeypatch.setenv(variable, URL)
    settings = resolve_ttt_settings(overrides)
    assert settings.training.backend == expected
    assert (settings.constrain, settings.temperature) == ((True, 0.8) if expected == "local" else (False, 1.0))


def test_key_from_tinker_auth_login_selects_tinker(monkeypatch):
    from tinker.lib._auth_token_provider import ApiKeyAuthProvider

    monkeypatch.setattr(ApiKeyAuthProvider, "create_from_stored", lambda: ApiKeyAuthProvider("tml-stored"))
    assert resolve_ttt_settings({}).training.backend == "tinker"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"training.url": URL, "endpoint": URL}, "drop endpoint, or pass --set training.backend=local"),
        ({"training.backend": "tinker", "constrain": True}, "drop constrain,"),
        ({"training.url": URL, "training.backend": "local"}, "training.url is for training.backend=tinker"),
        ({"training.url": "http://user:key@host"}, "TTME_TRAINING_API_KEY"),
        ({"training.backend": "gpu"}, "training.backend: Input should be 'auto', 'local' or 'tinker'"),
        ({"temperature": 0}, "needs temperature >= 0.1"),
        ({"framework": "thetaevolve", "training.backend": "local"}, "are for tttdiscover"),
        ({"arm": "none", "training.backend": "local"}, "are for the RL arms"),
    ],
)
def test_conflicting_settings_error_names_them(overrides, expected):
    with pytest.raises(UsageError, match=expected):
        resolve_ttt_settings(overrides)


@pytest.mark.parametrize(("key", "backend", "endpoint"), [("", "local", (URL,)), ("tml-key", "tinker", ())])
def test_study_endpoint_serves_only_rl_arms_that_train_locally(key, backend, endpoint, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", key)
    runs = read_study(locate_study("small"), [("test", {"endpoint": URL, "training.backend": "auto"})]).runs
    assert {settings.arm for settings in runs.values()} == {"none", "ttt", "ttme", "ttt+ttme"}
    assert (runs["demo-ttt-0"].training.backend, runs["demo-ttt-0"].endpoint) == (backend, endpoint)
    assert runs["demo-none-0"].endpoint == (URL,)
