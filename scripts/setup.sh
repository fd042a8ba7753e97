#!/usr/bin/env bash
# Installs TTME into .venv with the given extras (such as "demo,ray"), at the locked versions.
# uv finds or downloads the Python of .python-version, or of UV_PYTHON.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-}
stamp=".venv/ttme-$({ echo "$PWD"; cat .python-version pyproject.toml requirements.lock; } | cksum | cut -d' ' -f1)"

is_installed() {
  for extra in base ${extras//,/ }; do [ -e "$stamp-$extra" ] || return 1; done
}
is_installed && exit 0

mkdir -p .uv
exec 9>>.uv/setup.lock  # NFS locks only a file that is open for writing
flock 9  # jobs that start together install once
is_installed && exit 0

echo "Installing TTME${extras:+ with $extras} into .venv. The first time may take a few minutes." >&2
PATH=$PATH:$PWD/.uv/bin
if ! command -v uv >/dev/null; then
  (cd / && python3 -m venv "$OLDPWD/.uv")  # in the checkout, pyenv's python3 would require .python-version
  .uv/bin/python -m pip install --quiet --quiet --disable-pip-version-check uv
fi
if [ -e .venv ] && ! grep -qs '^uv = ' .venv/pyvenv.cfg; then
  backup=.venv-$(date +%Y%m%d-%H%M%S)
  echo "The existing .venv was not made by uv. It is kept as $backup." >&2
  mv .venv "$backup"
fi
[ -x .venv/bin/python ] || uv venv --quiet --clear .venv

install() {
  uv pip install --quiet --python .venv --compile-bytecode -c requirements.lock --editable ".${extras:+[$extras]}" "$@"
}
# The default PyTorch brings several GB of CUDA, which a machine with no GPU cannot use.
{ ! nvidia-smi >/dev/null 2>&1 && install --torch-backend cpu 2>/dev/null; } || install
for extra in base ${extras//,/ }; do touch "$stamp-$extra"; done
