#!/usr/bin/env bash
# Builds the Go, Node and C++ examples and runs them against real clusters. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

debian=(
  g++ pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler protobuf-compiler-grpc
  golang-go golang-google-grpc-dev golang-google-protobuf-dev golang-github-golang-protobuf-1-5-dev
  protoc-gen-go protoc-gen-go-grpc
)
missing=()
for tool in go protoc protoc-gen-go protoc-gen-go-grpc c++ grpc_cpp_plugin pkg-config node npm; do
  command -v "$tool" >/dev/null || missing+=("$tool")
done
pkg-config --exists grpc++ protobuf 2>/dev/null || missing+=("gRPC for C++")
command -v npm >/dev/null || debian+=(nodejs npm)

if ((${#missing[@]})); then
  if [[ $EUID != 0 ]] || ! command -v apt-get >/dev/null; then
    echo "missing: ${missing[*]}. On Debian: sudo apt-get install ${debian[*]}" >&2
    exit 1
  fi
  apt-get update -qq
  apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "${debian[@]}"
fi

# Debian has no grpcurl. Without it its tests are skipped, and say so.
PATH="$PATH:$PWD/build/grpcurl/bin"
if ! command -v grpcurl >/dev/null && command -v micromamba >/dev/null; then
  micromamba create -y -q -p "$PWD/build/grpcurl" -c conda-forge grpcurl
fi

make -s -C examples/go
make -s -C examples/cpp -j2
(cd examples/node && npm ci --silent --ignore-scripts --no-audit --no-fund)

exec "${PYTHON:-python3}" -m pytest tests/clients/run_*.py "$@"
