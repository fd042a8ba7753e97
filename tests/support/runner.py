"""Runs `ttme` in a child of a fork server that has preloaded the slow imports, and reads the resulting store."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil

from ttme.store import Store

FORKSERVER_CONTEXT = multiprocessing.get_context("forkserver")
FORKSERVER_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def _run_child(target, arguments, environment, output_paths):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, path in zip((1, 2), output_paths, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    target(*arguments)


def _run_cli(argv, initializer):
    from ttme.cli.main import main

    if initializer:
        initializer()
    sys.argv = ["ttme", *argv]
    main()


class ForkedProcess:
    def __init__(self, target, *arguments, env=None):
        self._output_files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        output_paths = [file.name for file in self._output_files]
        self.process = FORKSERVER_CONTEXT.Process(
            target=_run_child, args=(target, arguments, environment, output_paths)
        )
        self.process.start()

    def wait_for_exit(self, expected_code=0, timeout=900):
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        self.exit_code = self.process.exitcode
        assert expected_code is None or self.exit_code == expected_code, (
            f"exit code {self.exit_code}, expected {expected_code}\n{self.out}\n{self.err}"
        )
        assert "Traceback" not in self.err, self.err
        return self

    out = property(lambda self: Path(self._output_files[0].name).read_text())
    err = property(lambda self: Path(self._output_files[1].name).read_text())


def start_ttme(*argv, env=None, initializer=None):
    """Start `ttme` with `argv`. `initializer`, a picklable function, runs first in the new process."""
    return ForkedProcess(_run_cli, [str(argument) for argument in argv], initializer, env=env)


def run_ttme(*argv, expected_code=0, **options):
    return start_ttme(*argv, **options).wait_for_exit(expected_code)


def build_run_argv(framework, task, run_directory, model, url, *extra_argv, **settings):
    """Return the argv of a short run against the server at `url`. In a key of `settings`, `__` stands for a dot."""
    settings = {"steps": 4, "parents": 2, "candidates": 4, "context": 150_000} | settings
    set_options = [f"--set={key.replace('__', '.')}={json.dumps(value)}" for key, value in settings.items()]
    endpoint = ["--endpoint", url] if url else []
    return [
        "run",
        framework,
        "--task",
        task,
        "--out",
        run_directory,
        "--model",
        model,
        *endpoint,
        *set_options,
        *extra_argv,
    ]


def query_rows(run_directory, query, *parameters):
    """Return the rows of `query` as dicts, with each text blob's digest replaced by its text."""
    blob_columns = {"code", "direction", "detail", "output", "prompt", "reply"}
    if "incidents" in query:  # this table stores `detail` inline
        blob_columns.remove("detail")
    with closing(Store.from_directory(Path(run_directory))) as store:
        return [
            {key: store.blobs.get_text(value) if key in blob_columns else value for key, value in dict(row).items()}
            for row in store.db.execute_sql(query, *parameters)
        ]


def read_search_state(run_directory):
    """Return the run's parents, candidates, archive digests and best files."""
    return {
        "parents": query_rows(run_directory, "SELECT * FROM parents ORDER BY step, slot"),
        "candidates": query_rows(
            run_directory, "SELECT id, parent, score, error, code FROM candidates ORDER BY step, position"
        ),
        "steps": query_rows(run_directory, "SELECT step, best, best_score, archive_size, archive_digest FROM steps"),
        "best": [path.read_bytes() for path in sorted(Path(run_directory).glob("best_*"))],
    }


def read_full_state(run_directory):
    """Return `read_search_state`, the memory tables, and each candidate's branch, strategy and direction."""
    tables = ("guideline_updates", "strategy_updates", "strategies", "notes", "method_states")
    briefs = query_rows(run_directory, "SELECT id, branch, strategy, direction FROM candidates ORDER BY step, position")
    memories = {table: query_rows(run_directory, f"SELECT * FROM {table} ORDER BY 1, 2") for table in tables}
    return read_search_state(run_directory) | memories | {"briefs": briefs}


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def have_exited(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_alive, pids))


def read_candidate_prompts(run_directory):
    return [
        call["prompt"]
        for call in query_rows(run_directory, "SELECT prompt FROM calls WHERE candidate NOT NULL ORDER BY step")
    ]


def run_standalone_program(program, cwd):
    """Run `program` in a process that cannot import ttme, and return its stdout."""
    code = f"import runpy, sys; sys.modules['ttme'] = None; runpy.run_path({str(program)!r}, run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, check=True).stdout
