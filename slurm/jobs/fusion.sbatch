#!/usr/bin/env bash
# fusion.sbatch PROGRAM FOLDER [FLAG OF BENCH...]
# Times a minute of requests at each rate, with nothing, the norm, and the quantisation too fused
# into the allreduce. The same seed gives each the same prompts and arrivals.
#SBATCH --job-name=lockstep-fusion
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
set -euo pipefail
readonly program=$1 folder=$2 flags=("${@:3}")
readonly figures=({mean,median,p99}_ttft_ms {mean,median,p99}_tpot_ms)
declare -rA fusions=(
    [unfused]="--no-fuse-allreduce --no-fuse-quantization"
    [norm]="--fuse-allreduce --no-fuse-quantization"
    [norm+quant]="--fuse-allreduce --fuse-quantization"
)

# bench RATE FUSION JSON
bench() {
    local switches
    read -ra switches <<<"${fusions[$2]}"
    srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none \
        "$program" bench latency --no-floors --model nvidia/Llama-3.3-70B-Instruct-FP8 \
        --input-len 1024 --output-len 256 --num-prompts $((60 * $1)) "${flags[@]}" \
        --request-rate "$1" "${switches[@]}" --json "$3"
}

row() {
    printf '%16s' "$@"
    echo
}

mkdir -p "$folder"
row requests/s fused "${figures[@]}" >"$folder/fusion.txt"
for rate in 1 5 10; do
    for fusion in unfused norm norm+quant; do
        json=$folder/$fusion-$rate.json
        bench "$rate" "$fusion" "$json"
        values=()
        for figure in "${figures[@]}"; do
            values+=("$(sed -n "s/^ *\"$figure\": \([^,]*\).*/\1/p" "$json")")
        done
        row "$rate" "$fusion" "${values[@]}" >>"$folder/fusion.txt"
    done
done
cat "$folder/fusion.txt"
