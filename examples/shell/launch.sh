#!/usr/bin/env bash
# Usage: launch.sh RANKS [ARGUMENTS OF THE TRAINER]
set -eu
ranks=$1
shift

# The ranks meet in a file, so launches that run side by side need no ports of their own.
meeting=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$meeting"' EXIT

for ((rank = 0; rank < ranks; rank++)); do
    RANK=$rank WORLD_SIZE=$ranks python -m trainer.train --rendezvous "$meeting/file" "$@" &
    waiting[rank]=$!
done
# A bare `wait` would exit 0 whatever the ranks did.
for pid in "${waiting[@]}"; do
    wait "$pid"
done
