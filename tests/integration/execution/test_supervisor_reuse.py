"""A core's supervisor and spawner serve many jobs, and nothing passes from one job to the next."""

import asyncio
import resource
import uuid
from pathlib import Path

import pytest

from tests.integration.execution.jobs import find_launcher_process, is_alive, make_job, wait_until
from ttme.exceptions import TtmeError
from ttme.execution.pool.local import LocalExecutor
from ttme.execution.types import Limits

SCAN_MEMORY_PROGRAM = """
    import ctypes, re
    markers = set()
    for line in open("/proc/self/maps").read().splitlines():
        addresses, permissions, *_ = line.split()
        if permissions == "rw-p":
            start, end = (int(address, 16) for address in addresses.split("-"))
            markers.update(re.findall(rb"marker-[0-9a-f]{32}", (ctypes.c_char * (end - start)).from_address(start)))
    print(*(marker.decode() for marker in markers))
"""


@pytest.fixture
def run_on_one_core(sandbox):
    executor = LocalExecutor(Limits(memory_mb=128), sandbox, core_count=1)
    yield lambda code, **fields: asyncio.run(executor.run_job(make_job(code, **fields)))
    asyncio.run(executor.close())


def test_jobs_reuse_two_processes_and_leak_no_descriptors(run_on_one_core):
    def describe_processes():
        return [(process.pid, process.num_fds()) for process in find_launcher_process().children(recursive=True)]

    run_on_one_core("")
    expected = describe_processes()
    for code in ("", "raise SystemExit(1)", "import os; os.remove('main.py')", "import os; os.fork()"):
        run_on_one_core(code)
    assert len(expected) == 2 and describe_processes() == expected


def test_program_memory_has_no_data_of_an_earlier_job(run_on_one_core):
    earlier_marker, own_marker = (f"marker-{uuid.uuid4().hex}" for _ in range(2))
    code = f"print({earlier_marker!r}); open('result', 'w').write({earlier_marker!r})"
    for _ in range(2):
        run_on_one_core(code, env={"MARKER": earlier_marker}, output_patterns=("result",))
    assert run_on_one_core(SCAN_MEMORY_PROGRAM, env={"MARKER": own_marker}).stdout.split() == [own_marker]


@pytest.mark.parametrize("final_statement", ["os._exit(0)", "os.abort()", "time.sleep(600)"])
def test_memory_peak_does_not_count_against_the_next_job(run_on_one_core, final_statement):
    assert run_on_one_core(f"import os, time; data = b'x' * (150 * 2**20); {final_statement}").ending == "memory"
    assert run_on_one_core("").is_successful


@pytest.mark.parametrize("process_index", [0, 1], ids=["supervisor", "spawner"])
def test_idle_process_that_is_killed_is_replaced(run_on_one_core, process_index):
    run_on_one_core("")
    processes = find_launcher_process().children(recursive=True)
    processes[process_index].kill()
    asyncio.run(wait_until(lambda: not any(map(is_alive, processes))))
    assert run_on_one_core("print(1)").stdout == "1\n"


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_each_program_gets_new_namespaces(run_on_one_core):
    code = """
        import ctypes, os, socket
        print(os.getpid(), len(open("/proc/sysvipc/shm").readlines()), len(open("/proc/net/tcp").readlines()))
        assert ctypes.CDLL(None).shmget(1, 4096, 0o1600) >= 0
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
            server.accept()[0].close()  # which leaves a connection in TIME_WAIT
    """
    results = [run_on_one_core(code) for _ in range(2)]
    assert [(result.stdout, result.stderr) for result in results] == [("3 1 1\n", "")] * 2


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
@pytest.mark.parametrize("is_trusted", [False, True])
def test_sandbox_helper_inherits_only_its_streams_and_the_core(run_on_one_core, is_trusted):
    code = "import os; print(sorted(os.listdir('/proc/2/fd')), os.sched_getaffinity(2) == os.sched_getaffinity(0))"
    assert run_on_one_core(code, is_trusted=is_trusted).stdout == "['0', '1', '2'] True\n"


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_failure_before_the_fork_names_its_cause(run_on_one_core):
    run_on_one_core("")
    _, spawner = find_launcher_process().children(recursive=True)
    free_fds = sorted(set(range(64)) - {int(path.name) for path in Path(f"/proc/{spawner.pid}/fd").iterdir()})
    spawner.rlimit(resource.RLIMIT_NOFILE, (free_fds[3], free_fds[3]))  # it can receive a job's 3 descriptors only
    with pytest.raises(TtmeError, match=r"did not start a program.*Too many open files"):
        run_on_one_core("")
    assert run_on_one_core("").is_successful
