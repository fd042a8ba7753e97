"""Initializes each interpreter of a program; workers import it as `sitecustomize`. It enforces no restriction."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CPU_COUNT = 2
SHARED_MEMORY_VARIABLE = "TTME_SHARED_MEMORY"  # names the directory that replaces /dev/shm, if one is needed
JOB_HOOK_FILE = "_ttme_on_start.py"  # if a job has this file, each of its interpreters runs it first


def patch_shared_memory() -> None:
    """Back multiprocessing's semaphores and shared memory with files in the job directory.

    The C library uses /dev/shm. Landlock could only allow that entire directory, including other processes' files.
    """
    import ctypes
    import mmap
    from importlib import import_module
    from pathlib import Path

    native = import_module("_multiprocessing")
    shared = import_module("_posixshmem")
    lock_type: Any = native.SemLock
    semaphore_bytes = 128

    def open_file(name: str, flags: int, mode: int = 0o600) -> int:
        return os.open(Path(os.environ[SHARED_MEMORY_VARIABLE], name.lstrip("/")), flags, mode)

    def remove_file(name: str) -> None:
        Path(os.environ[SHARED_MEMORY_VARIABLE], name.lstrip("/")).unlink()

    class SemLock(lock_type):
        name: str | None = None

        def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
            os.close(open_file(name, os.O_CREAT | os.O_EXCL | os.O_RDWR))
            lock = cls._rebuild(0, kind, maxvalue, name)
            if ctypes.CDLL(None).sem_init(ctypes.c_void_p(lock.handle), 1, value):
                raise ValueError(f"a semaphore cannot start at {value}")
            if unlink:
                remove_file(name)
                lock.name = None
            return lock

        @classmethod
        def _rebuild(cls, handle: int, kind: int, maxvalue: int, name: str) -> Any:
            with open(open_file(name, os.O_RDWR), "r+b") as file:
                file.truncate(semaphore_bytes)
                memory = mmap.mmap(file.fileno(), semaphore_bytes)
            # If the name is None, the native type accepts the address of any semaphore as its handle.
            lock = super()._rebuild(ctypes.addressof(ctypes.c_char.from_buffer(memory)), kind, maxvalue, None)
            lock.name = name
            lock.memory = memory
            return lock

    vars(native).update(SemLock=SemLock, sem_unlink=remove_file)
    vars(shared).update(shm_open=open_file, shm_unlink=remove_file)
    import_module("multiprocessing.heap").Arena._dir_candidates = []  # so that it falls back to TMPDIR


def install_fifo_fallback(connection: Any) -> None:
    """Make multiprocessing's listeners and clients, and so its managers, use FIFOs if sockets are denied."""
    import select

    listen_on_socket, connect_to_socket = connection.SocketListener, connection.SocketClient
    id_length = 16

    class PipeConnection(connection.Connection):
        def __init__(self, reader: int, writer: int) -> None:
            os.set_blocking(reader, True)
            os.set_blocking(writer, True)
            super().__init__(reader)
            self._writer = connection.Connection(writer)

        def _send(self, buffer: bytes) -> None:
            self._writer._send(buffer)

        def _close(self) -> None:
            self._writer.close()
            super()._close()

    class PipeListener:
        _last_accepted = None

        def __init__(self, address: str) -> None:
            os.mkfifo(address)
            self._address = address
            self._requests = open(address, "r+b", buffering=0)  # noqa: PTH123, SIM115
            self.close = self._requests.close

        def accept(self) -> PipeConnection:
            path = f"{self._address}-{self._requests.read(id_length).decode()}"
            reader = os.open(f"{path}-in", os.O_RDONLY | os.O_NONBLOCK)
            writer = os.open(f"{path}-out", os.O_WRONLY | os.O_NONBLOCK)
            os.write(writer, b"1")
            return PipeConnection(reader, writer)

    def connect_to_pipe(address: str) -> PipeConnection:
        path = f"{address}-{os.urandom(id_length // 2).hex()}"
        with os.fdopen(os.open(address, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as requests:
            for suffix in ("in", "out"):
                os.mkfifo(f"{path}-{suffix}")
            pipe = PipeConnection(os.open(f"{path}-out", os.O_RDONLY | os.O_NONBLOCK), os.open(f"{path}-in", os.O_RDWR))
            requests.write(path[-id_length:].encode())
            poller = select.poll()
            poller.register(pipe, select.POLLIN)
            poller.register(requests, select.POLLERR)  # the listener has closed
            is_accepted = pipe.fileno() in dict(poller.poll()) and os.read(pipe.fileno(), 1)
        for suffix in ("in", "out"):
            os.unlink(f"{path}-{suffix}")  # noqa: PTH108
        if not is_accepted:
            raise ConnectionRefusedError(address)
        return pipe

    def make_listener(address: Any, family: str, backlog: int = 1) -> Any:
        try:
            return listen_on_socket(address, family, backlog)
        except PermissionError:
            if family != "AF_UNIX":
                raise
            return PipeListener(address)

    def make_client(address: Any) -> Any:
        try:
            return connect_to_socket(address)
        except PermissionError:
            if not isinstance(address, str):
                raise
            return connect_to_pipe(address)

    vars(connection).update(SocketListener=make_listener, SocketClient=make_client)


class PostImportHook:
    """Calls `callback` on a module after its import, at no cost to programs that never import it."""

    def __init__(self, module_name: str, callback: Callable[[object], None]) -> None:
        self.module_name = module_name
        self.callback = callback

    def install_hook(self) -> None:
        if self.module_name in sys.modules:
            self.callback(sys.modules[self.module_name])
        else:
            sys.meta_path.insert(0, self)  # type: ignore[arg-type]

    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        if name != self.module_name:
            return None
        from importlib.machinery import PathFinder, SourceFileLoader

        callback = self.callback

        class Loader(SourceFileLoader):
            def exec_module(self, module: object) -> None:
                super().exec_module(module)  # type: ignore[arg-type]
                callback(module)

        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec


def patch_cpu_count() -> None:
    """Audited as "CPU count" (score): os.cpu_count() is {cpu_count} on every machine. Upstream uses the real count.

    `Pool()` therefore has the same size everywhere, and `Pool(cpu_count() - 1)` is not empty.
    """
    os.cpu_count = lambda: CPU_COUNT
    if hasattr(os, "process_cpu_count"):  # which sizes pools since Python 3.13
        os.process_cpu_count = os.cpu_count


def set_default_start_method(context: Any) -> None:
    """Audited as "Start method" (score): multiprocessing forks by default on every Python, as it does on upstream's.

    Python 3.14's default is forkserver, which needs a named socket.
    """
    context._default_context._default_context = context._concrete_contexts["fork"]


def prepare_interpreter(should_emulate_shm: bool) -> None:
    """Apply the patches that are the same for every job, so that a launcher applies them once for all its forks."""
    patch_cpu_count()
    PostImportHook("multiprocessing.context", set_default_start_method).install_hook()
    if should_emulate_shm:
        PostImportHook("multiprocessing", lambda _: patch_shared_memory()).install_hook()
        PostImportHook("multiprocessing.connection", install_fifo_fallback).install_hook()
        # joblib's workers read their memory use from /proc, which Landlock allows only for the first process.
        loky_module = "joblib.externals.loky.process_executor"
        PostImportHook(loky_module, lambda loky: vars(loky).update(_USE_PSUTIL=False)).install_hook()


def run_job_hook(compile_source: Callable[[bytes, str], Any]) -> None:
    hook = os.path.join(os.environ["HOME"], JOB_HOOK_FILE)  # noqa: PTH118 (pathlib would slow every worker's start)
    if os.path.exists(hook):  # noqa: PTH110
        with open(hook, "rb") as file:  # noqa: PTH123
            exec(compile_source(file.read(), hook), {"__file__": hook})


if __name__ == "sitecustomize":
    prepare_interpreter(SHARED_MEMORY_VARIABLE in os.environ)
    run_job_hook(lambda source, name: compile(source, name, "exec", dont_inherit=True))
