"""The operations that a sandbox denies. Each test creates the sockets, user files and processes that it targets."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import ttme

pytestmark = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock", "landlock 1"], indirect=True)


@pytest.fixture
def list_allowed_statements(run_code):
    """Return a function that executes `statements` in the sandbox and returns those that succeed."""

    def list_allowed_statements(*statements):
        result = run_code(f"""
            import ctypes, json, os, resource, socket
            def invoke_syscall(*arguments):  # some builds of Python have no wrappers for newer system calls
                if (result := ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))) < 0:
                    raise OSError
                return result
            succeeded = []
            for statement in {statements!r}:
                try:
                    exec(statement)
                    succeeded.append(statement)
                except (OSError, ImportError):
                    pass
            print(json.dumps(succeeded))
        """)
        assert result.is_successful, result.stderr
        return json.loads(result.stdout)

    return list_allowed_statements


def test_network_access_is_denied(list_allowed_statements, job_tmpdir, process_marker):
    servers = [
        (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(job_tmpdir / "stream")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(job_tmpdir / "datagram")),
        (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{process_marker}"),
    ]
    with ExitStack() as stack:
        statements = [f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {str(job_tmpdir / 'datagram')!r})"]
        for family, socket_type, address in servers:
            server = stack.enter_context(socket.socket(family, socket_type))
            server.bind(address)
            if socket_type == socket.SOCK_STREAM:
                server.listen()
            # On a network namespace's loopback interface, only the second datagram fails with ECONNREFUSED.
            client_code = f"s.connect({server.getsockname()!r}); s.send(b'x'); s.send(b'x')"
            statements.append(f"with socket.socket({family}, {socket_type}) as s: {client_code}")
        subprocess.run([sys.executable, "-c", "\n".join(["import socket", *statements])], check=True)
        assert list_allowed_statements(*statements) == []


def test_user_files_are_inaccessible(list_allowed_statements, tmp_path, shared_tmpdir):
    private_file = tmp_path / "private_file"
    private_file.write_text("secret")
    private_file.chmod(0o600)
    before = private_file.stat()
    path = repr(str(private_file))
    assert not list_allowed_statements(
        f"open({path}).read()",
        f"open({path}, 'a')",
        f"os.truncate({path}, 0)",
        f"os.open({path}, os.O_RDONLY | os.O_TRUNC)",
        f"os.link({path}, 'hard_link')",
        f"os.remove({path})",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        f"os.listdir({str(shared_tmpdir)!r})",
        f"open({__file__!r})",
        f"open({str(Path(ttme.__file__).parents[2] / 'pyproject.toml')!r})",
        f"os.open({pytest.__file__!r}, os.O_WRONLY)",
    )
    list_allowed_statements(
        f"os.chmod({path}, 0o777)", f"os.utime({path}, (0, 0))", f"os.setxattr({path}, 'user.x', b'x')"
    )
    after = private_file.stat()
    assert (after.st_mode, after.st_ctime_ns, after.st_size) == (before.st_mode, before.st_ctime_ns, 6)


def test_external_shared_memory_is_inaccessible(list_allowed_statements, process_marker):
    shared_file = Path("/dev/shm", process_marker)
    shared_file.write_text("secret")
    try:
        assert list_allowed_statements(f"open({str(shared_file)!r})", f"os.remove({str(shared_file)!r})") == []
    finally:
        shared_file.unlink()


def test_other_processes_are_inaccessible(list_allowed_statements):
    with subprocess.Popen(["sleep", "600"], env={**os.environ, "KEY": "secret"}, process_group=0) as process:
        try:
            assert not list_allowed_statements(
                f"open('/proc/{process.pid}/environ').read()",
                f"open('/proc/{process.pid}/cmdline').read()",
                f"os.kill({process.pid}, 9)",
                f"os.killpg({process.pid}, 9)",
                f"invoke_syscall(424, invoke_syscall(434, {process.pid}, 0), 9, 0, 0)",  # pidfd_send_signal, pidfd_open
                f"resource.prlimit({process.pid}, resource.RLIMIT_NOFILE, (1, 1))",
            )
            assert process.poll() is None
        finally:
            process.kill()


def test_program_has_no_capabilities_or_inherited_descriptors(run_code):
    result = run_code("""
        import os
        print(*[line.split()[1] for line in open("/proc/self/status") if line[:6] in ("CapEff", "CapPrm")])
        print([n for n in range(3, 256) if os.path.exists(f"/proc/self/fd/{n}")])
    """)
    assert result.stdout == f"{'0' * 16} {'0' * 16}\n[]\n"
