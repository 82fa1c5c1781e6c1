#!/usr/bin/env bash
# merge.sbatch PROGRAM OUT SHARDS
#SBATCH --job-name=lockstep-merge
#SBATCH --ntasks=1
#SBATCH --time=1:00:00
set -euo pipefail
readonly program=$1 output=$2 shards=$3

parts=()
for ((shard = 0; shard < shards; shard++)); do
    parts+=("$output.shard-$shard")
done
exec "$program" merge -o "$output" -- "${parts[@]}"
