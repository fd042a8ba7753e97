"""Scripts that are copied into each job directory and run inside the sandbox. They must not import TTME.

Those for user-defined tasks may run on the user's interpreter, so they require only Python 3.9's standard library.
"""

from functools import cache
from pathlib import Path

FILE_PREFIX = "_ttme_"  # prevents name collisions between harness files and task files in the job directory
JOB_CONFIG_FILE = f"{FILE_PREFIX}config.json"
RESULT_FILE = f"{FILE_PREFIX}result"
INPUT_FILE = f"{FILE_PREFIX}input"


def get_script_name(name: str) -> str:
    return f"{FILE_PREFIX}{name}.py"


@cache
def read_source(name: str) -> bytes:
    return Path(__file__).with_name(f"{name}.py").read_bytes()


def read_scripts(*names: str) -> dict[str, bytes]:
    return {get_script_name(name): read_source(name) for name in names}
