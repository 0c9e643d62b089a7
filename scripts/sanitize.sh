#!/usr/bin/env bash
# Usage: scripts/sanitize.sh address,undefined|thread [options of GoogleTest]
#
# Builds the collective library alone under these sanitizers and runs its C++ tests. Then installs
# it, and builds and runs the examples against that. Everything lies in build/sanitize-*.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly sanitizers=${1:?Name the sanitizers: address,undefined or thread.}
readonly home=$PWD/build/sanitize-${sanitizers%%,*}
shift
PATH=$PWD/.venv/bin:$PATH

quietly() { "$@" &>"$home/build.log" || { cat "$home/build.log" >&2; exit 1; }; }

# The runtimes of older compilers crash where addresses are very random. Some containers do not let
# a process turn that off.
run() { if setarch -R true 2>/dev/null; then setarch -R "$@"; else "$@"; fi; }

mkdir -p "$home"
echo "==> Building with -fsanitize=$sanitizers"
quietly cmake -S . -B "$home" -G Ninja -DPLAIT_TRAIN=OFF -DPLAIT_ADAPTORS=OFF -DPLAIT_TESTS=ON \
  -DPLAIT_SANITIZE="$sanitizers"
quietly cmake --build "$home" -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
run "$home/plait_tests" "$@"

flags="-fsanitize=$sanitizers -fno-sanitize-recover=all"
quietly cmake --install "$home" --prefix "$home/prefix"
CFLAGS=$flags CXXFLAGS=$flags \
  quietly cmake -S examples/comm -B "$home/examples" -G Ninja -DCMAKE_PREFIX_PATH="$home/prefix"
quietly cmake --build "$home/examples"
run "$home/examples/basics"
run "$home/examples/overlap"
