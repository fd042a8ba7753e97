import json

import pytest

from tests.conftest import require_checkout
from tests.support.runner import build_run_argv, run_ttme
from tests.support.tiny_models import DIGIT_TASK, write_digit_model


@pytest.fixture(scope="session")
def digit_model(tmp_path_factory):
    return write_digit_model(tmp_path_factory.mktemp("models") / "digits")


@pytest.fixture
def build_command(digit_model, tmp_path):
    """Return a function that gives the command line of an RL run on the digit task, in `tmp_path / name`."""
    require_checkout("tttdiscover")
    (task := tmp_path / "digit.py").write_text(DIGIT_TASK)

    def build_argv(name="run", url=None, model=digit_model, **settings):
        defaults = {"arm": "ttt", "steps": 3, "context": 2048, "reply_tokens": 8, "training__learning_rate": 1e-3}
        defaults |= {} if "training__url" in settings else {"training__backend": "local"}
        defaults |= {} if url or "training__url" in settings else {"serving": "embedded"}
        return build_run_argv("tttdiscover", task, tmp_path / name, model, url, **defaults | settings)

    return build_argv


def get_updates(run_directory):
    return json.loads(run_ttme("show", run_directory, "--json").out)["training"]["updates"]
