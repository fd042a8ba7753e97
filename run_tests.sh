#!/usr/bin/env bash
# Sets up .venv if need be, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
scripts/setup.sh dev
exec .venv/bin/python -m pytest -q --numprocesses 2 --dist worksteal "$@"
