#!/usr/bin/env bash
# Runs this checkout's tests on the oldest torch and transformers that pyproject.toml claims. Arguments go to pytest.
# They are installed into a venv of their own: OLDEST_VENV names its folder, and PYTHON the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${OLDEST_VENV:-.venv-oldest}
[[ -x $venv/bin/python ]] || "${PYTHON:-python3}" -m venv "$venv"
venv=$(cd "$venv" && pwd)

requirements=$("$venv/bin/python" - <<'PYTHON'
import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["dev"]:
    print(re.sub(r"^(torch|transformers)>=", r"\1==", requirement))
PYTHON
)
if [[ $requirements != "$(cat "$venv/requirements.txt" 2>/dev/null)" ]]; then
  echo "Installing the oldest torch and transformers into $venv ..." >&2
  "$venv/bin/python" -m pip install --quiet --no-compile --requirement <(echo "$requirements")
  echo "$requirements" >"$venv/requirements.txt"
fi
# Each time, since another checkout may have used this venv last.
"$venv/bin/python" -m pip install --quiet --no-deps --editable .

export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
unset PYTHONDONTWRITEBYTECODE # or every process that a test starts would compile the same modules
exec "$venv/bin/python" -m pytest "$@"
