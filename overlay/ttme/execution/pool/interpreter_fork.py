"""Runs a job's script in a fork of the launcher, as a new interpreter would, but with NumPy imported already.

The launcher has only a program's base environment variables and never reads a job, so a fork contains no secret and
no other program's state.
"""

import atexit
import ctypes
import gc
import io
import os
import random
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from ttme.execution import harness
from ttme.execution.sandbox import startup

_PRELOADED_MODULES = (
    *("numpy", "numpy.random", "concurrent.futures.process", "array", "faulthandler"),
    *("inspect", "json", "msgpack", "pkgutil", "runpy"),
)
_CODE_CACHE: dict[bytes, CodeType] = {}  # the compiled harness scripts, by source
_flush_c_streams = ctypes.CDLL(None).fflush


def preload_modules(should_emulate_shm: bool) -> None:
    """Import and compile what every job needs. In a fork, copy-on-write makes this several times slower."""
    for name in _PRELOADED_MODULES:
        import_module(name)
    random.Random("")  # a string seed imports a hash module
    startup.prepare_interpreter(should_emulate_shm)
    for name in ("paper", "solve", "score", "evaluate", "on_start"):
        source = harness.read_source(name)
        _CODE_CACHE[source] = _compile_source(source, harness.get_script_name(name))
    # Register each module under the name of its copy in the job directory, which a program's workers import.
    for name in ("seeding", "metrics", "integrity"):
        module = sys.modules[harness.FILE_PREFIX + name] = ModuleType(harness.FILE_PREFIX + name)
        exec(_compile_source(harness.read_source(name), harness.get_script_name(name)), vars(module))


def _compile_source(source: bytes, filename: str) -> CodeType:
    return _CODE_CACHE.get(source) or compile(source, filename, "exec", dont_inherit=True)


def reset_interpreter_state(directory: Path, script: str, variables: Mapping[str, str]) -> None:
    """Reinitialize the state that a new interpreter sets at start-up, and add `variables` to the environment."""
    os.chdir(directory)
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.argv = [script]
    sys.path[:0] = [str(directory), *variables["PYTHONPATH"].split(":")]
    sys.stdout = sys.__stdout__ = _open_unbuffered_stream(1, "surrogateescape")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _open_unbuffered_stream(2, "backslashreplace")  # type: ignore[misc]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
    process: Any = import_module("multiprocessing.process")
    process.ORIGINAL_DIR = str(directory)
    process.current_process().authkey = os.urandom(32)
    import_module("numpy.random").seed(int.from_bytes(os.urandom(4)))


def run_script(script: Path) -> NoReturn:
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script)
    exit_code = 1
    try:
        startup.run_job_hook(_compile_source)
        exec(_compile_source(script.read_bytes(), main.__file__), vars(main))
        exit_code = 0
    except SystemExit as request:
        if isinstance(request.code, int | None):
            exit_code = (request.code or 0) % 256
        else:
            print(request.code, file=sys.stderr)
    except BaseException as error:
        traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    finally:
        _exit_interpreter(main, exit_code)


def _exit_interpreter(main_module: ModuleType, exit_code: int) -> NoReturn:
    """Run the shutdown steps that a program can observe, then exit. Finalizing NumPy would only add time."""
    with suppress(BaseException):
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        vars(main_module).clear()  # closes the files that the program left open
        gc.collect()
        sys.stdout.flush()
        sys.stderr.flush()
    _flush_c_streams(None)
    os._exit(exit_code)


def _open_unbuffered_stream(descriptor: int, errors: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), "utf-8", errors, write_through=True)
