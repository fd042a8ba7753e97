"""Valid programs run, with the same environment and output in every sandbox."""

import asyncio
import json
import os
import shutil
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.integration.execution.jobs import list_job_directories, make_job
from ttme.exceptions import TtmeError
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Job, Limits


def test_input_files_are_written_and_output_files_are_collected(sandbox, get_shared_executor, shared_tmpdir):
    code = b"import pkg.data, sys; open('out.json', 'w').write(pkg.data.TEXT); print(pkg.data.TEXT); sys.exit(3)"
    files = {"main.py": code, "pkg/data.py": "TEXT = 'Erdős'".encode()}
    result = asyncio.run(get_shared_executor(sandbox).run_job(Job(files, 60, output_patterns=("*.json", "absent"))))
    assert (result.ending, result.exit_code, result.stdout) == ("exited", 3, "Erdős\n")
    assert result.files == {"out.json": "Erdős".encode()}
    assert not list_job_directories(shared_tmpdir)


def test_environment_is_cleared_and_cpu_affinity_is_fixed(sandbox, make_executor, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    code = """
        import json, os
        os.sched_setaffinity(0, range(1024))
        print(json.dumps([dict(os.environ), list(os.sched_getaffinity(0))]))
    """
    result = asyncio.run(make_executor(sandbox).run_job(make_job(code, env={"JOB_VARIABLE": "yes"})))
    variables, core_ids = json.loads(result.stdout)
    assert "secret" not in result.stdout
    assert core_ids == [min(os.sched_getaffinity(0))]
    expected = {"JOB_VARIABLE": "yes", "HOME": ".", "TMPDIR": ".tmp", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    assert expected.items() <= variables.items()


def test_output_is_deterministic_and_truncated_to_its_tail(run_code, sandbox, make_executor):
    code = """
        for line in range(20000):
            print(__file__, hash("text"), line)
        1 / 0
    """
    first = run_code(code)
    second = asyncio.run(make_executor(sandbox).run_job(make_job(code)))  # forked from a different launcher
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)
    assert len(first.stdout) == 64 * 1024 and first.stdout.endswith(" 19999\n")
    assert 'File "main.py", line 4' in first.stderr


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock", "landlock 1", "none"], indirect=True)
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_and_threads_run(run_code, start_method):
    result = run_code(f"""
        import multiprocessing, shutil, subprocess, tempfile
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from multiprocessing.shared_memory import SharedMemory

        def increment_total(total, name):
            for _ in range(500):
                with total.get_lock():
                    total.value += 1
            memory = SharedMemory(name)
            memory.buf[0] = 7

        if __name__ == "__main__":
            context = multiprocessing.get_context({start_method!r})
            with context.Pool() as pool:
                print(pool.map(abs, [-1, -2]))
            with ProcessPoolExecutor(2, context) as workers, ThreadPoolExecutor(8) as threads:
                print(*workers.map(abs, [-3]), *threads.map(abs, [-4]))
            total, memory = context.Value("i"), SharedMemory(create=True, size=8)
            counters = [context.Process(target=increment_total, args=(total, memory.name)) for _ in range(2)]
            [counter.start() for counter in counters]
            [counter.join() for counter in counters]
            print(total.value, memory.buf[0])
            memory.unlink()
            with tempfile.TemporaryDirectory() as directory:
                shutil.copy2("main.py", directory)
            child = subprocess.Popen(["sleep", "600"])
            child.terminate()
            print(child.wait())
    """)
    assert (result.stdout, result.stderr) == ("[1, 2]\n3 4\n1000 7\n-15\n", "")


def test_scipy_solves_a_linear_program(run_code):
    result = run_code("""
        from scipy.optimize import linprog
        print(linprog([1, 2], A_ub=[[-1, -1]], b_ub=[-3], method="highs").fun)
    """)
    assert (result.stdout, result.stderr) == ("3.0\n", "")


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"], indirect=True)
def test_cvxpy_solves_a_quadratic_program(run_code):
    if not all(map(find_spec, ("cvxpy", "tqdm", "yaml"))):
        pytest.skip("the solvers extra is not installed")
    result = run_code("""
        import cvxpy, tqdm, yaml
        x = cvxpy.Variable()
        print(round(cvxpy.Problem(cvxpy.Minimize(cvxpy.square(x)), [x >= 2]).solve()))
    """)
    assert result.is_successful and result.stdout.endswith("4\n"), result.stderr


def test_only_regular_files_in_the_job_directory_are_collected(run_code, tmp_path):
    (tmp_path / "private.json").write_text("secret")
    code = f"""
        import os
        os.symlink({str(tmp_path / "private.json")!r}, "link.json")
        os.symlink({str(tmp_path)!r}, "external")
        os.symlink("loop.json", "loop.json")
        os.mkfifo("pipe.json")
        os.makedirs("directory.json/deep")
        open("directory.json/deep/real.json", "w").write("[]")
    """
    result = run_code(code, output_patterns=("*.json", "*/*.json", "**/*.json", "external/private.json"))
    assert result.is_successful and result.files == {"directory.json/deep/real.json": b"[]"}


@pytest.mark.parametrize("job", [Job({"../main.py": b""}, 60), make_job("", output_patterns=("../*",))])
def test_path_outside_the_job_directory_is_rejected(get_shared_executor, job):
    with pytest.raises(TtmeError, match="not a path inside"):
        asyncio.run(get_shared_executor("none").run_job(job))


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_compiled_binary_and_shell_script_are_executable(run_code):
    result = run_code("""
        import os, pathlib, subprocess
        pathlib.Path("main.c").write_text("int main() { return 7; }")
        pathlib.Path("script").write_text("#!/bin/sh\\nexit 3")
        os.chmod("script", 0o755)
        print(subprocess.call("./script"), subprocess.call("cc main.c -o $TMPDIR/main && $TMPDIR/main", shell=True))
    """)
    assert result.stdout == "3 7\n", result.stderr


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"], indirect=True)
def test_chmod_does_not_affect_files_outside_the_job_directory(run_code, tmp_path):
    (outside := tmp_path / "outside").touch(0o600)
    assert run_code(f"import os; os.symlink({str(outside)!r}, 'link'); os.chmod('link', 0o777)").is_successful
    assert outside.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_manager_shares_objects_with_workers(run_code, start_method):
    result = run_code(f"""
        import multiprocessing
        def store_value(shared, key):
            shared[key] = "x" * 100_000
        if __name__ == "__main__":
            context = multiprocessing.get_context({start_method!r})
            with context.Manager() as manager, context.Pool(2) as pool:
                shared = manager.dict()
                pool.starmap(store_value, [(shared, key) for key in range(6)])
                print(sum(map(len, shared.values())))
    """)
    assert (result.stdout, result.stderr) == ("600000\n", "")


def test_default_pools_have_two_workers_and_joblib_runs(run_code):
    result = run_code("""
        import multiprocessing, joblib
        from concurrent.futures import ProcessPoolExecutor
        with multiprocessing.Pool() as pool, ProcessPoolExecutor() as executor:
            print(pool._processes, executor._max_workers, pool.map(abs, [-1]), list(executor.map(abs, [-2])))
        print(multiprocessing.get_start_method(), joblib.Parallel(2)(joblib.delayed(abs)(-n) for n in (3, 4)))
    """)
    assert result.stdout == "2 2 [1] [2]\nfork [3, 4]\n", result.stderr


def test_program_can_start_an_interpreter_that_is_reached_through_links(sandbox, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/private.txt").touch()
    (tmp_path / "links/python").symlink_to(Path(sys.executable).resolve())
    (executable := tmp_path / "env/bin/python").unlink()
    executable.symlink_to("../../links/python")
    code = f"""
        import os, subprocess, sys
        subprocess.run([sys.executable, "-c", "import json, sys; print(sys.prefix)"], check=True)
        try:
            print(open({str(tmp_path / "links/private.txt")!r}).read() + "readable")
        except OSError:
            print("hidden")
    """
    executor = LocalExecutor(Limits(), sandbox, python=str(executable))
    try:
        result = asyncio.run(executor.run_job(make_job(code)))
    finally:
        asyncio.run(executor.close())
    assert result.stdout.split() == [str(tmp_path / "env"), "readable" if sandbox == "none" else "hidden"], (
        result.stderr
    )
