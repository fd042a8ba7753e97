#!/usr/bin/env python3
"""Check out and patch the upstream frameworks: run `ttme bootstrap`, creating .venv first if necessary."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    python, root = sys.executable, Path(__file__).resolve().parent
    if not find_spec("ttme"):
        if exit_code := subprocess.run([root / "scripts" / "setup.sh"]).returncode:
            sys.exit(exit_code)
        python = str(root / ".venv" / "bin" / "python")
    os.execv(python, [python, "-m", "ttme", "bootstrap", *sys.argv[1:]])
