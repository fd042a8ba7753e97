#!/usr/bin/env bash
# Rewrites requirements.lock from pyproject.toml, keeping the versions that still fit. With --upgrade, takes the latest.
# uv.lock is not used, since it names a registry. vLLM is left out, since it pins its own PyTorch.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:$PWD/.venv/bin uv pip compile pyproject.toml --extra dev --extra solvers \
  --python-version "$(cat .python-version)" --python-platform x86_64-manylinux_2_28 --only-binary :all: \
  --no-annotate --custom-compile-command scripts/lock.sh --quiet --output-file requirements.lock "$@"
