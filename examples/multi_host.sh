#!/usr/bin/env bash
# Serve one model from several hosts: each host is a pipeline stage, and its ranks share the tensors.
#
#     examples/multi_host.sh a,b 8 /models/llama --host 0.0.0.0
#
# The first host serves HTTP. `mpiexec`, which may be MPICH's or Open MPI's, must reach the others,
# usually by ssh. Every host needs this Python environment and the model at the same paths.
set -euo pipefail

if [ $# -lt 3 ] || ! [[ $2 =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: $0 HOST,HOST,... RANKS_PER_HOST MODEL [flags of aserve serve]" >&2
    exit 2
fi
IFS=, read -ra hosts <<<"$1"
each=$2
shift 2

# By its whole path, since a shell on another host has not activated the environment.
aserve=$(command -v aserve) || { echo "aserve is not on PATH." >&2; exit 1; }
slots=$(IFS=,; echo "${hosts[*]/%/:$each}")

exec mpiexec -n $((${#hosts[@]} * each)) --host "$slots" --bind-to none \
    "$aserve" serve "$@" --pp "${#hosts[@]}" --tp "$each"
