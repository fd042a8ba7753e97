import compileall
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import ttme
from tests.support.chat_formats import FORMATS, write_tokenizer
from tests.support.chat_server import ChatServer
from tests.support.runner import build_run_argv, run_ttme
from tests.support.server import ScriptedServer
from ttme.execution import paper_environment
from ttme.tasks.catalog import PAPER_TASKS
from ttme.upstream.checkout import ensure_checkout, find_checkout
from ttme.utils.files import get_cache_directory

REAL_RUN = Path(__file__).with_name("real_run")  # a recorded run of SmolLM3-3B on the demo task
EXAMPLE_METHOD_PATHS = sorted(map(str, (Path(__file__).parents[1] / "examples" / "methods").glob("*.py")))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # with parallel workers, PyTorch's threads would spin for a core
# With PYTHONDONTWRITEBYTECODE set, every run would otherwise compile the package again.
compileall.compile_dir(Path(ttme.__file__).parent, quiet=2)


@cache
def has_python(version):
    """Return whether uv finds Python `version` without a download."""
    command = [sys.executable, "-m", "uv", "python", "find", "--no-project", version]
    return not subprocess.run(command, cwd="/", capture_output=True, check=False).returncode


def require_paper_environment():
    if not paper_environment.is_environment_built() and not has_python(paper_environment.PYTHON_VERSION):
        pytest.skip(f"no Python for the paper's programs: run `uv python install {paper_environment.PYTHON_VERSION}`")
    return paper_environment.ensure_environment()


def require_checkout(framework, task="demo"):
    """Return the checkout of `framework`, or skip the test if it needs a missing clone. Never contacts GitHub."""
    if framework == "tttdiscover" and task not in PAPER_TASKS:
        return ensure_checkout(framework, should_allow_release=True)  # from the package index
    if not (checkout := find_checkout(framework)):
        pytest.skip(f"no clone of {framework}: run `python bootstrap.py {framework}`")
    if framework == "tttdiscover":
        require_paper_environment()
    return checkout


@pytest.fixture(scope="session", autouse=True)
def isolated_core_locks(tmp_path_factory):
    """Set a private TMPDIR, which contains the core locks, so that tests do not wait for the cores of other runs."""
    os.environ["TMPDIR"] = str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function that calls `build(directory)` once for each `name`, across all workers of this session."""
    root = tmp_path_factory.getbasetemp()
    root = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "shared"

    def get_directory(name, build):
        with FileLock(root / f"{name}.lock"):
            if not (marker := root / f"{name}.built").exists():
                shutil.rmtree(root / name, ignore_errors=True)
                build(root / name)
                marker.touch()
        return root / name

    return get_directory


@pytest.fixture(scope="session")
def model_directories(build_once):
    return {family: build_once(family, partial(write_tokenizer, family=family)) for family in FORMATS}


@pytest.fixture
def copy_baseline_run(build_once, model_directories, tmp_path):
    """Return a function that copies a finished run to `tmp_path / name`.

    The run is the one that `build_short_run` gives for the same arguments on a default server. It is made only once.
    """

    def copy_run(framework="tttdiscover", task="demo", *, name="baseline", **settings):
        require_checkout(framework, task)

        def build_run(directory):
            with ScriptedServer(model := model_directories["qwen3"]) as server:
                run_ttme(*build_run_argv(framework, task, directory, model, server.url, **settings))

        key = hashlib.sha256(repr((framework, task, sorted(settings.items()))).encode()).hexdigest()[:12]
        return shutil.copytree(build_once(f"run-{key}", build_run), tmp_path / name)

    return copy_run


@pytest.fixture
def server(model_directories):
    with ScriptedServer(model_directories["qwen3"]) as running_server:
        yield running_server


@pytest.fixture
def build_short_run(model_directories, server, tmp_path):
    """Return a function that builds the argv and the run directory of a short run against `server`."""

    def build_run(framework="tttdiscover", task="demo", *extra_argv, name="run", **settings):
        require_checkout(framework, task)
        run_directory = tmp_path / name
        argv = build_run_argv(
            framework, task, run_directory, model_directories["qwen3"], server.url, *extra_argv, **settings
        )
        return argv, run_directory

    return build_run


@pytest.fixture
def chat_server():
    with ChatServer() as running_server:
        yield running_server


@pytest.fixture
def build_chat_run(chat_server, tmp_path):
    """Return a function that builds the argv and the run directory of a short run against `chat_server`."""

    def build_run(framework="tttdiscover", task="demo", *extra_argv, name="chat", **settings):
        require_checkout(framework, task)
        run_directory = tmp_path / name
        options = ["--api", "chat", *extra_argv]
        argv = build_run_argv(framework, task, run_directory, "served", chat_server.url, *options, **settings)
        return argv, run_directory

    return build_run


@pytest.fixture(params=["tttdiscover", "thetaevolve"])
def framework(request):
    require_checkout(request.param)
    return request.param


@pytest.fixture
def remove_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("TTME_HOME", str(get_cache_directory()))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD", "TINKER_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
