"""Builds best_program.py: a prelude that recreates the search's environment, followed by the unchanged program."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ttme.execution import harness

TASK_COPY_DIRECTORY = "task"  # holds the task's files, next to best_program.py
PROGRAM_SEPARATOR = "# ---- The program, as the search ran it ----\n"

_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
_HOISTED_PREFIX = "# moved to the top: "
_HEADER_TEMPLATE = """\
# The best program of a TTME run. `python best_program.py` runs it as the search did, but with no sandbox.
{future}import os as _os
import sys as _sys

_INPUTS = _os.path.join(_os.path.dirname(_os.path.abspath(__file__)), "{inputs}")
_sys.path.append(_INPUTS)
_sys.dont_write_bytecode = True
"""
_TASK_IMPORT_TEMPLATE = """\
if "ttme_task" not in _sys.modules:  # the task file, which gives the program `score`
    _task = _sys.modules["ttme_task"] = type(_sys)("ttme_task")
    _task.__file__ = _os.path.join(_INPUTS, "ttme_task.py")
    exec({source!r}, vars(_task))
score = _sys.modules["ttme_task"].score
try:
    import numpy as np
except ImportError:
    pass
"""
_START_HOOK_TEMPLATE = """\
exec({source!r}, {{"__file__": _os.path.join(_INPUTS, "on_start.py")}})  # restores names that NumPy has removed
"""
_MAIN_TEMPLATE = """\
if __name__ == "__main__":
    _sys.path.insert(0, _os.path.dirname(_INPUTS))
    if _os.path.isdir(_INPUTS):
        _os.chdir(_INPUTS)
    import multiprocessing, pathlib, tempfile
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")
    _directory = tempfile.TemporaryDirectory()  # worker processes import this module too
    pathlib.Path(_directory.name, "_ttme_seeding.py").write_text({seeding!r})
    _sys.path.append(_directory.name)
    __import__("_ttme_seeding").seed_everything({seed}, {uses_joblib!r})  # seeds `random` and NumPy
"""
_CALL_TEMPLATE = """\
    import importlib, json
    __import__("_ttme_seeding").limit_pool_size({pool_workers})
    _program = importlib.import_module(_os.path.basename(__file__).removesuffix(".py"))
    _result = _program.{call}
    _text = json.dumps(_result, default=lambda value: value.tolist() if hasattr(value, "tolist") else list(value))
    print(_text)
{then}    _sys.exit()
"""


def wrap_task_file_program(code: str, task_source: str, seed: int, parent_construction: Any) -> str:
    call = f"solve(json.loads({json.dumps(parent_construction)!r}))"
    print_score = '    print("score:", _sys.modules["ttme_task"].score(json.loads(_text)), file=_sys.stderr)\n'
    call_block = _CALL_TEMPLATE.format(call=call, then=print_score, pool_workers=2)
    return _assemble_script(code, seed, call_block + _TASK_IMPORT_TEMPLATE.format(source=task_source))


def wrap_entry_point(code: str, preamble: str, call: str, seed: int, pool_workers: int) -> str:
    definitions = f"exec({preamble!r})  # the verifier, and the parent's construction\n"
    call_block = _CALL_TEMPLATE.format(call=call, then="", pool_workers=pool_workers)
    return _assemble_script(code, seed, call_block + definitions)


def wrap_script(
    code: str, seed: int, environment: dict[str, str] | None = None, import_roots: Sequence[str] = ()
) -> str:
    prelude = f"    _os.environ.update({environment!r})\n" if environment else ""
    prelude += "".join(f"_sys.path.append(_os.path.join(_INPUTS, {root!r}))\n" for root in import_roots)
    return _assemble_script(code, seed, prelude)


def unwrap_program(text: str) -> str:
    """Return the program in `text`, without its prelude if it has one."""
    return text.partition(PROGRAM_SEPARATOR)[2].replace(_HOISTED_PREFIX, "") if PROGRAM_SEPARATOR in text else text


def _assemble_script(code: str, seed: int, task_prelude: str) -> str:
    header = _HEADER_TEMPLATE.format(future="".join(_FUTURE_IMPORT.findall(code)), inputs=TASK_COPY_DIRECTORY)
    seeding = harness.read_source("seeding").decode()
    main_block = _MAIN_TEMPLATE.format(seeding=seeding, seed=seed, uses_joblib="joblib" if "joblib" in code else "")
    start_hook = _START_HOOK_TEMPLATE.format(source=harness.read_source("on_start").decode())
    program = _FUTURE_IMPORT.sub(lambda match: _HOISTED_PREFIX + match[0], code).rstrip()
    return f"{header}{main_block}{task_prelude}{start_hook}\n{PROGRAM_SEPARATOR}{program}\n"
