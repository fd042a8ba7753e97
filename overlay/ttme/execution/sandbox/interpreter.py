"""A Python interpreter's version and paths. Other interpreters run this as a script, so it must not import TTME."""

from __future__ import annotations

import json
import site
import sys
from typing import NamedTuple


class Interpreter(NamedTuple):
    """A Python installation that can run programs."""

    executable: str
    version: list[int]
    base_executable: str  # outside any virtual environment
    prefixes: list[str]
    package_paths: list[str]
    user_base: str | None  # set if packages from `pip install --user` are enabled


def get_current_interpreter() -> Interpreter:
    user_packages = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return Interpreter(
        executable=sys.executable,
        version=list(sys.version_info[:3]),
        base_executable=getattr(sys, "_base_executable", sys.executable),
        prefixes=[sys.prefix, sys.base_prefix],
        package_paths=site.getsitepackages() + user_packages,
        user_base=site.getuserbase() if user_packages else None,
    )


if __name__ == "__main__":
    print(json.dumps(get_current_interpreter()))
