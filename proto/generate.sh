#!/usr/bin/env bash
# Writes the Python stubs of the .proto files. With --check, fails if the committed ones differ.
#
# Stubs refuse a runtime older than their generator, so the generator is old on purpose, has an
# environment of its own, and sets the floors of grpcio and protobuf in pyproject.toml.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=.cache/protoc
if [ ! -f $tools/ready ]; then
  "${PYTHON:-python3}" -m venv $tools
  $tools/bin/pip install --quiet grpcio-tools==1.75.1 protobuf==6.31.1 mypy-protobuf==3.7.0
  touch $tools/ready
fi
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT
PYTHONWARNINGS=ignore PATH="$PWD/$tools/bin:$PATH" python -m grpc_tools.protoc -Iheadrace/proto=proto \
  --python_out="$out" --grpc_python_out="$out" --mypy_out=quiet:"$out" \
  --mypy_grpc_out=quiet:"$out" headrace/proto/{inference,policy,replay}.proto
for fresh in "$out"/headrace/proto/*; do
  committed=proto/$(basename "$fresh")
  if [ "${1:-}" != --check ]; then
    cp "$fresh" "$committed"
  elif ! cmp --quiet "$fresh" "$committed"; then
    echo "$committed is out of date: run 'make stubs'" >&2
    exit 1
  fi
done
