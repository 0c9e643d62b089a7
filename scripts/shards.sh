#!/usr/bin/env bash
# Usage: scripts/shards.sh PROGRAM [options of GoogleTest]
#
# Runs the two halves of a GoogleTest program at once, since many of its tests wait. It uses xargs
# because `&` would make them ignore Ctrl-C.
set -euo pipefail
printf '%s\n' 0 1 | xargs -P 2 -I @shard env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=@shard "$@"
