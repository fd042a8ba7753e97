"""Recovery from kills, outages and full disks. TTME_KILLS and TTME_OUTAGE_SECONDS scale these tests."""

import itertools
import os
import random
import resource
import signal
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from benchmarks import barrier
from tests.conftest import EXAMPLE_METHOD_PATHS, require_checkout
from tests.support import fake_llm
from tests.support.ray_cluster import isolate_test, start_ray_cluster
from tests.support.runner import have_exited, query_rows, read_full_state, run_ttme, start_ttme, wait_until
from tests.support.server import FAILURE_MODES
from ttme.search.replay import derive_seed

KILL_COUNT = int(os.environ.get("TTME_KILLS", "4"))  # per framework for arm=ttme; other arms get half
OUTAGE_SECONDS = float(os.environ.get("TTME_OUTAGE_SECONDS", "2"))


def count_rows(run_directory, table):
    if not (run_directory / "run.sqlite").exists():
        return 0
    return query_rows(run_directory, f"SELECT count(*) AS row_count FROM {table}")[0]["row_count"]


def list_descendant_pids(run):
    if not run.process.is_alive():
        return []
    return [child.pid for child in psutil.Process(run.process.pid).children(recursive=True)]


def wait_for_requests(run, server, request_count):
    """Return once `server` has received `request_count` requests or `run` has exited."""
    wait_until(lambda: len(server.requests) >= request_count or not run.process.is_alive())


@pytest.mark.parametrize(
    "arm", ["ttme", "ttme-release", "ttme-adaptive", *EXAMPLE_METHOD_PATHS], ids=lambda arm: Path(arm).stem
)
def test_run_resumes_exactly_after_sigkill(arm, framework, build_short_run, server):
    required_kill_count = KILL_COUNT if arm == "ttme" else KILL_COUNT // 2
    task = "demo" if KILL_COUNT < 10 else {"tttdiscover": "ac1", "thetaevolve": "ac3"}[framework]
    build_run = partial(build_short_run, framework, task, arm=arm, seed=5, candidates=2)
    argv, expected_directory = build_run(name="uninterrupted")
    run_ttme("--help")  # start the fork server, so that run_seconds excludes its imports
    start_time = time.monotonic()
    run_ttme(*argv)
    run_seconds, request_count = time.monotonic() - start_time, len(server.requests)
    expected = read_full_state(expected_directory)
    assert expected["strategies"] or arm != "ttme"
    rng, latency_rng = random.Random(0), random.Random(1)
    server.get_delay_seconds = lambda: latency_rng.random() / 20

    kill_count, run_indexes = 0, itertools.count()
    while kill_count < required_kill_count:
        argv, run_directory = build_run(name=f"killed-{next(run_indexes)}")
        stored_call_seeds, stored_candidates = set(), []
        while True:
            server.requests.clear()
            run = start_ttme(*argv)
            if kill_count == required_kill_count:
                run.process.join(900)
            elif kill_count % 2:  # kill during the search, however long startup takes
                wait_for_requests(run, server, rng.randint(request_count // 4, request_count * 2 // 3))
                run.process.join(rng.uniform(0, 0.3))
            else:  # kill at a random time, which may be during startup
                run.process.join(rng.uniform(0.05, 0.5) * run_seconds)
            descendant_pids = list_descendant_pids(run)
            run.wait_for_exit(None, timeout=0)
            assert not stored_call_seeds & {request["seed"] for request in server.requests}
            if run.exit_code != -signal.SIGKILL:
                break
            kill_count += 1
            wait_until(partial(have_exited, descendant_pids))
            if count_rows(run_directory, "calls"):
                calls = query_rows(run_directory, "SELECT key FROM calls")
                stored_call_seeds = {derive_seed(5, call["key"]) for call in calls}
                stored_candidates += query_rows(run_directory, "SELECT id, seconds FROM candidates")
        assert run.exit_code == 0, run.err
        assert read_full_state(run_directory) == expected
        # A candidate that was evaluated twice would have a different `seconds`.
        candidates = query_rows(run_directory, "SELECT id, seconds FROM candidates")
        assert all(candidate in candidates for candidate in stored_candidates)


def test_request_failures_and_outage_do_not_change_result(framework, copy_baseline_run, build_short_run, server):
    expected = read_full_state(copy_baseline_run(framework))
    rng = random.Random(0)
    server.get_failure_mode = lambda: rng.choice(FAILURE_MODES) if rng.random() < 0.2 else None
    argv, run_directory = build_short_run(framework, silence_seconds=1)
    run = start_ttme(*argv)
    wait_until(lambda: count_rows(run_directory, "steps"))
    server.__exit__()
    time.sleep(OUTAGE_SECONDS)
    server.__enter__()
    assert "Retrying" in run.wait_for_exit().err
    assert read_full_state(run_directory) == expected
    assert query_rows(run_directory, "SELECT DISTINCT kind FROM incidents") == [{"kind": "resampled"}]
    assert "Tokens lost" in run.out


def test_barrier_schedule_and_extended_run_match_overlapped_run(framework, build_short_run):
    build_run = partial(build_short_run, framework, parents=3, candidates=2)
    argv, overlapped_directory = build_run(name="overlapped")
    runs = [start_ttme(*argv)]
    argv, barrier_directory = build_run(name="barrier")
    runs.append(start_ttme(*argv, initializer=barrier.install_barrier_schedule))
    for steps in (3, 4):
        argv, extended_directory = build_run(name="extended", steps=steps)
        run_ttme(*argv)
    for run in runs:
        run.wait_for_exit()
    expected = read_full_state(overlapped_directory)
    assert expected["strategies"]
    assert read_full_state(barrier_directory) == expected
    assert read_full_state(extended_directory) == expected


def test_thetaevolve_resumes_exactly_after_island_migration(build_short_run, server):
    server.generate_answer = lambda prompt, rng: (
        fake_llm.generate_answer(prompt, rng) if rng.random() < 0.03 else fake_llm.format_diff("a", "b")
    )
    build_run = partial(build_short_run, "thetaevolve", "ac3", parents=16, candidates=8, arm="none")
    argv, expected_directory = build_run(name="uninterrupted", steps=4)
    run = start_ttme(*argv)
    for steps in (2, 4):
        argv, resumed_directory = build_run(name="resumed", steps=steps)
        run_ttme(*argv)
    run.wait_for_exit()
    assert read_full_state(resumed_directory) == read_full_state(expected_directory)
    # Migration copies programs, so the archive exceeds the seed plus two steps of 128 candidates.
    assert query_rows(expected_directory, "SELECT archive_size FROM steps")[1]["archive_size"] > 1 + 2 * 128


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_run_locks_its_directory_and_stops_on_signal(build_short_run, server, signal_number):
    server.generate_answer = lambda prompt, rng: "```python\ndef solve(previous):\n    while True: pass\n```"
    argv, _ = build_short_run(budget=500, arm="none")
    run = start_ttme(*argv)
    wait_until(lambda: len(server.requests) == 8)
    assert "Another process" in run_ttme(*argv, expected_code=1).err
    descendant_pids = list_descendant_pids(run)
    os.kill(run.process.pid, signal_number)
    assert "run the same command:\n  ttme run tttdiscover" in run.wait_for_exit(1, timeout=30).err
    wait_until(lambda: have_exited(descendant_pids))


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, resource.RLIM_INFINITY))


def test_run_resumes_after_full_disk_outage_and_wrong_api_key(copy_baseline_run, build_short_run, server):
    expected = read_full_state(copy_baseline_run(steps=2))
    argv, run_directory = build_short_run(steps=2, outage_seconds=0.5)
    assert "Check the disk" in run_ttme(*argv, initializer=limit_file_size, expected_code=1).err
    server.get_failure_mode = lambda: "503"
    assert "HTTP 503" in run_ttme(*argv, expected_code=1).err
    server.get_failure_mode = lambda: None
    server.api_key = "the-right-secret"
    stderr = run_ttme(*argv, env={"TTME_API_KEY": "the-wrong-secret"}, expected_code=1).err
    assert "TTME_API_KEY" in stderr and "-secret" not in stderr
    run_ttme(*argv, env={"TTME_API_KEY": server.api_key})
    assert read_full_state(run_directory) == expected
    assert not any(b"-secret" in path.read_bytes() for path in run_directory.rglob("*") if path.is_file())


@pytest.fixture
def tttdiscover_checkout():
    """Fetch the checkout before `isolate_test` enters its namespace, which has no network."""
    return require_checkout("tttdiscover")


@pytest.mark.usefixtures("tttdiscover_checkout")
@pytest.mark.parametrize(("framework", "task"), [("tttdiscover", "demo"), ("thetaevolve", "ac3")])
@isolate_test
def test_ray_run_matches_local_run_after_node_failure(framework, task, build_short_run):
    build_run = partial(build_short_run, framework, task, steps=2)
    argv, local_directory = build_run(name="local")
    run_ttme(*argv)
    with start_ray_cluster() as cluster:
        argv, run_directory = build_run("--ray", cluster.address)
        run = start_ttme(*argv)
        wait_until(lambda: count_rows(run_directory, "candidates WHERE seconds > 0"))
        cluster.kill_node(0)
        assert count_rows(run_directory, "steps") < 2
        run.wait_for_exit()
    assert read_full_state(run_directory) == read_full_state(local_directory)
