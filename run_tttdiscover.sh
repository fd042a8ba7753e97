#!/usr/bin/env bash
# Sets up .venv if need be, then runs `ttme run tttdiscover`, which installs and bootstraps what the run needs.
set -euo pipefail
root=$(dirname "$(readlink -f "$0")")
"$root/scripts/setup.sh"
TTME_INSTALL_EXTRAS=1 exec "$root/.venv/bin/ttme" run tttdiscover "$@"
