#!/usr/bin/env bash
# Usage: scripts/sanitize.sh address,undefined|thread [--build | options of GoogleTest]
#
# Builds the collective library alone under these sanitizers, and with --build stops there. Runs its
# C++ tests, installs it, and builds and runs the examples against that. Everything lies in
# build/sanitize-*.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly sanitizers=${1:?Name the sanitizers: address,undefined or thread.}
readonly home=$PWD/build/sanitize-${sanitizers%%,*}
shift
PATH=$PWD/.venv/bin:$PATH

# The lock makes a run wait for a build that was started ahead of it.
quietly() {
  local output
  output=$(flock "$home" "$@" 2>&1) || { echo "$output" >&2; exit 1; }
}

# The runtimes of older compilers crash where addresses are very random. Some containers do not let
# a process turn that off.
run() { if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi; }

build_example() {
  local flags="-fsanitize=$sanitizers -fno-sanitize-recover=all"
  CFLAGS=$flags CXXFLAGS=$flags \
    quietly cmake -S "$1" -B "$home/$1" -G Ninja -DCMAKE_PREFIX_PATH="$home/prefix"
  quietly cmake --build "$home/$1"
}

mkdir -p "$home"
echo "==> Building with -fsanitize=$sanitizers"
quietly cmake -S . -B "$home" -G Ninja -DPLAIT_TRAIN=OFF -DPLAIT_ADAPTORS=OFF -DPLAIT_TESTS=ON \
  -DPLAIT_SANITIZE="$sanitizers"
quietly cmake --build "$home" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
[[ ${1:-} != --build ]] || exit 0
run bash scripts/shards.sh "$home/plait_tests" "$@"

quietly cmake --install "$home" --prefix "$home/prefix"
build_example examples/comm
run "$home/examples/comm/basics"
run "$home/examples/comm/overlap"
run "$home/examples/comm/ring"
if [[ $sanitizers != thread ]]; then # Once is enough: plait_adaptor_tests is what loads them.
  shopt -s nullglob
  for plugin in examples/plugins/*/; do build_example "$plugin"; done
fi
