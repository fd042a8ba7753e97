import asyncio
import functools
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.integration.execution.jobs import make_job
from ttme.exceptions import TtmeError
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.sandbox import landlock
from ttme.execution.sandbox.selection import select_sandbox
from ttme.execution.types import Limits


@pytest.fixture(autouse=True)
def job_tmpdir(tmp_path, monkeypatch):  # requests tmp_path, which would otherwise be created inside this directory
    """Give the test a private TMPDIR, and so a private core pool. The path is short enough for Unix sockets."""
    directory = Path(tempfile.mkdtemp(dir="/tmp"))
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield directory
    shutil.rmtree(directory)


@functools.cache
def get_sandbox_error(sandbox):
    try:
        select_sandbox(sandbox)
    except TtmeError as error:
        return str(error).partition(". ")[0]
    return None


@pytest.fixture(params=["bubblewrap", "landlock", "none"])
def sandbox(request, monkeypatch):
    """Return a sandbox name. The parameter "landlock 1" restricts Landlock to ABI version 1."""
    name, _, abi_version = request.param.partition(" ")
    if error := get_sandbox_error(name):
        pytest.skip(error)
    if abi_version:
        monkeypatch.setattr(landlock, "get_abi_version", lambda: int(abi_version))
    return name


@pytest.fixture
def make_executor():
    """Return a function that creates an executor under `job_tmpdir`, for this test only."""
    executors = []

    def make_executor(sandbox, core_count=None):
        executors.append(LocalExecutor(Limits(), sandbox, core_count))
        return executors[-1]

    yield make_executor
    for executor in executors:
        asyncio.run(executor.close())


@pytest.fixture(scope="module")
def shared_tmpdir():
    """The parent of the shared executors' pool directory."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        yield Path(directory).resolve()


@pytest.fixture(scope="module")
def get_shared_executor(shared_tmpdir):
    """Return a function that caches executors for the module, because a launcher costs more than most jobs."""
    executors = {}

    def get_shared_executor(sandbox, **limits):
        key = (sandbox, landlock.get_abi_version(), Limits(**limits))
        if key not in executors:
            executors[key] = LocalExecutor(Limits(**limits), sandbox, pool_directory=shared_tmpdir / "ttme-shared")
        return executors[key]

    yield get_shared_executor
    for executor in executors.values():
        asyncio.run(executor.close())


@pytest.fixture
def run_code(sandbox, get_shared_executor):
    def run_code(code, limits=None, **fields):
        return asyncio.run(get_shared_executor(sandbox, **limits or {}).run_job(make_job(code, **fields)))

    return run_code


@pytest.fixture
def process_marker():
    return uuid.uuid4().hex
