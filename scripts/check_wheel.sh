#!/usr/bin/env bash
# Builds the wheel, installs it in a new venv outside the checkout, and uses it as a user would.
# Given a requirement, such as "git+file://$PWD", it builds that instead, and takes the newest libraries, not the lock's.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
uv() { "$root/.venv/bin/uv" --quiet "$@"; }
if [ $# -eq 0 ]; then
  uv build --wheel --out-dir "$work"
  source=file://$(echo "$work"/ttme-*.whl)
  export UV_CONSTRAINT=$root/requirements.lock
fi

cd "$work"
export TTME_HOME=$work/home
uv venv --python "$root/.venv/bin/python" venv
uv pip install --python venv --compile-bytecode "ttme @ ${1:-$source}"
megabytes=$(du -s --block-size=MB venv | tr -dc 0-9)
echo "The base installation takes $megabytes MB."
((megabytes <= 700)) && ! venv/bin/python -c 'import torch' 2>/dev/null || exit 1
PYTHONPATH=$root "$root/.venv/bin/python" - <<'PYTHON'
import os, subprocess
from tests.support.chat_server import ChatServer

del os.environ["PYTHONPATH"]
with ChatServer() as server:
    options = ["--api=chat", "--model=served", f"--endpoint={server.url}", "--steps=2", "--out=runs/chat"]
    subprocess.run(["venv/bin/ttme", "run", "tttdiscover", *options], check=True)
PYTHON
venv/bin/ttme audit tttdiscover >/dev/null
venv/bin/ttme verify demo runs/chat/best_construction.json
venv/bin/ttme report runs/chat --out report.html
venv/bin/ttme study small --dry-run >/dev/null

install_training() { uv pip install --python venv "ttme[training] @ ${1:-$source}" "${@:2}"; }
install_training "${1:-}" --torch-backend cpu 2>/dev/null || install_training "${1:-}"
venv/bin/ttme run tttdiscover --steps 1 --parents 1 --candidates 4 --out runs/demo
venv/bin/ttme run tttdiscover --arm ttt --set training.backend=local --steps 1 --parents 1 --candidates 4 --out runs/ttt
test -s runs/ttt/adapter/adapter_model.safetensors
echo "The wheel works."
