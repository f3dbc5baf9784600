#!/usr/bin/env bash
# Sets up, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
unset PYTHONDONTWRITEBYTECODE  # or every process that a test starts would compile the same modules
# One more worker than a small machine has cores, as the tests of timeouts only wait.
exec .venv/bin/python -m pytest --numprocesses=3 --dist=worksteal "$@"
