"""A temporary Ray cluster with no network access beyond loopback.

A Ray head queries cloud metadata addresses at start-up, so it starts only in a network namespace whose only
interface is loopback:

    @isolate_test
    def test_something(tmp_path):
        with start_ray_cluster() as cluster:
            ...  # cluster.address, cluster.kill_node(0)
"""

import fcntl
import functools
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

NAMESPACE_VARIABLE = "TTME_TEST_NAMESPACE"
NODE_MARKER_VARIABLE = "TTME_TEST_RAY_NODE"
ROOT = Path(__file__).parents[2]
PORT = 6379


@functools.cache
def get_unshare_command():
    """Return the `unshare` prefix, or None if unsupported. Its PID namespace kills leftover processes on exit."""
    user_options = ["--user", "--map-root-user"] if os.getuid() else []
    command = ["unshare", *user_options, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    is_supported = shutil.which("unshare") and not subprocess.run([*command, "true"], capture_output=True).returncode
    return command if is_supported else None


def run_isolated(command, timeout=600):
    """Run `command` in new namespaces with a private HOME. Skip the test if namespaces are unavailable."""
    if not get_unshare_command():
        pytest.skip("Ray is tested only in a network namespace, and `unshare` cannot make one here")
    from ttme.utils.files import get_cache_directory

    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: test\nprovider: {type: local}\n")
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))},
            NAMESPACE_VARIABLE: "1",
            "HOME": home,
            "TTME_HOME": str(get_cache_directory()),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        return subprocess.run(
            [*get_unshare_command(), sys.executable, __file__, *map(str, command)],
            env=environment,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=timeout,
        )


def isolate_test(test):
    """Run `test` in a pytest subprocess inside the namespaces. Both processes set up its fixtures."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        if NAMESPACE_VARIABLE in os.environ:
            return test(*args, **kwargs)
        name = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        with tempfile.TemporaryDirectory() as temporary_directory:
            options = ["-q", "-p", "no:cacheprovider", f"--basetemp={temporary_directory}/t"]
            result = run_isolated([sys.executable, "-m", "pytest", *options, name])
        summary = result.stdout.strip().rpartition("\n")[2]
        if result.returncode == 0 and "skipped" in summary:
            pytest.skip(result.stdout)
        assert result.returncode == 0 and "1 passed" in summary, result.stdout + result.stderr
        return None

    return wrapper


class Cluster:
    """A head with no CPUs, and nodes with one each. `node_directories[i]` is node i's TMPDIR.

    It uses `ray.cluster_utils`, because `ray start` creates only a head when Ray is restricted to loopback.
    """

    def __init__(self, root):
        from ray.cluster_utils import Cluster as RayCluster

        self.address = f"127.0.0.1:{PORT}"
        self.node_directories = []
        self._root = root
        self._nodes = RayCluster(shutdown_at_exit=False)
        self._node_markers = {}

    def start_head(self):
        fast_health_checks = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "health_check_failure_threshold": 3,
        }
        options = {"gcs_server_port": PORT, "include_dashboard": False}
        self._start_node("head", num_cpus=0, _system_config=fast_health_checks, **options)

    def add_node(self):
        self.node_directories.append(self._start_node(len(self.node_directories), num_cpus=1))

    def kill_node(self, index):
        """Simulate a node failure by sending SIGKILL to all of its processes. `index` may be "head"."""
        node_marker, suspended_processes = self._node_markers.pop(index), set()
        while new_processes := set(_find_node_processes(node_marker)) - suspended_processes:
            suspended_processes |= new_processes
            for process in new_processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()  # prevents cleanup in response to another process's exit
        for process in suspended_processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def stop_nodes(self):
        for index in list(self._node_markers):
            self.kill_node(index)

    def _start_node(self, index, **options):
        node_directory = self._root / str(index)
        node_directory.mkdir()
        self._node_markers[index] = uuid.uuid4().hex
        with mock.patch.dict(
            os.environ, {"TMPDIR": str(node_directory), NODE_MARKER_VARIABLE: self._node_markers[index]}
        ):
            self._nodes.add_node(node_ip_address="127.0.0.1", object_store_memory=80 * 2**20, **options)
        return node_directory


def _find_node_processes(node_marker):
    """Yield the processes that have `node_marker` in their environment, and their descendants."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(NODE_MARKER_VARIABLE) == node_marker:
                yield from (process, *process.children(recursive=True))


@contextmanager
def start_ray_cluster(node_count=2):
    assert NAMESPACE_VARIABLE in os.environ, "start Ray only under @isolate_test or run_isolated"
    assert _is_loopback_only(), "the network namespace has an active interface other than loopback"
    # Not under TMPDIR: Ray's socket paths must stay under 108 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        cluster = Cluster(Path(root))
        try:
            cluster.start_head()
            for _ in range(node_count):
                cluster.add_node()
            yield cluster
        finally:
            cluster.stop_nodes()


def _is_loopback_only():
    return [name for name, status in psutil.net_if_stats().items() if status.isup] == ["lo"]


def _run_init_process(command):
    """Act as the namespace's PID 1: bring up loopback, run `command`, and reap orphans until it exits."""
    set_flags_request, up_flag = 0x8914, 1  # SIOCSIFFLAGS, IFF_UP
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, set_flags_request, struct.pack("16sH22x", b"lo", up_flag))
    child_pid = os.posix_spawnp(command[0], command, os.environ)
    while (wait_result := os.wait())[0] != child_pid:
        pass
    sys.exit(os.waitstatus_to_exitcode(wait_result[1]))


if __name__ == "__main__":
    _run_init_process(sys.argv[1:])
