"""Programs can read and execute the files in `sandbox_paths`, and cannot change them."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest

from tests.integration.execution.jobs import make_job
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Limits

pytestmark = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"], indirect=True)


def run_program(sandbox, sandbox_paths, code):
    async def run_job():
        executor = LocalExecutor(Limits(), sandbox, sandbox_paths=[str(path) for path in sandbox_paths])
        try:
            return await executor.run_job(make_job(code))
        finally:
            await executor.close()

    result = asyncio.run(run_job())
    assert result.is_successful, result.stderr
    return result.stdout.split()


def test_listed_paths_are_read_only_and_their_tools_are_on_path(sandbox, tmp_path):
    for name in ("toolchain/bin/greet", "data/table.txt", "other/table.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("#!/bin/sh\necho hello\n" if "bin" in name else "42")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "link").symlink_to("data")
    (tmp_path / "data/escape.txt").symlink_to(tmp_path / "other/table.txt")
    code = f"""
        import subprocess
        subprocess.run(["greet"], check=True)
        for name, mode in [("link/table.txt", "r"), ("data/table.txt", "r"), ("data/table.txt", "a"),
                           ("data/new.txt", "w"), ("other/table.txt", "r"), ("data/escape.txt", "r")]:
            try:
                print(open({str(tmp_path)!r} + "/" + name, mode + "+" * (mode != "r")).read() or "opened")
            except OSError:
                print("denied")
    """
    output = run_program(sandbox, [tmp_path / "toolchain", tmp_path / "link"], code)
    assert output == ["hello", "42", "42", "denied", "denied", "denied", "denied"]


def test_cargo_builds_with_rustups_layout(sandbox):
    rustup_home = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
    if not shutil.which("rustup") or not (rustup_home / "toolchains").is_dir():
        pytest.skip("rustup is not installed")
    code = """
        import subprocess
        subprocess.run(["cargo", "new", "--quiet", "greeting"], check=True)
        subprocess.run(["cargo", "run", "--quiet"], cwd="greeting", check=True)
    """
    assert run_program(sandbox, [Path(shutil.which("rustup")).parent, rustup_home], code) == ["Hello,", "world!"]
