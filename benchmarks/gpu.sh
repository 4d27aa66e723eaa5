#!/bin/bash
# Builds verikern without a network, runs everything that needs a GPU, and writes a report.
# docs/gpu.md describes it; --help lists the flags. PYTHON names another interpreter.
set -euo pipefail
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu/run.py" "$@"
