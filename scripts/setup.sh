#!/usr/bin/env bash
# Makes .venv and installs Meshwright into it. An argument names extras, as in `scripts/setup.sh dev`.
# TORCH overrides the torch requirement, and PYTHON the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:+[$1]}
stamp=".venv/installed-${1:-base}"
if [[ $stamp -nt pyproject.toml && $stamp -nt scripts/constraints.txt && -z ${TORCH:-} ]]; then exit 0; fi
[[ -x .venv/bin/python ]] || "${PYTHON:-python3}" -m venv .venv
echo "Installing Meshwright and its dependencies into .venv ..." >&2
if [[ -n ${TORCH:-} ]]; then torch=("$TORCH"); else torch=(--constraint scripts/constraints.txt); fi
.venv/bin/python -m pip install --quiet --no-compile "${torch[@]}" --editable ".$extras"
# pip would compile on one core. Some packages ship templates that are not Python, which is harmless.
seldom_imported='/(tests?|transformers/models|plotly/graph_objs|scipy|fontTools|torch/testing)/'
.venv/bin/python -m compileall -qq -j0 -x "$seldom_imported" .venv/lib meshwright 2>/dev/null || true
touch "$stamp"
