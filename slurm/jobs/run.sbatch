#!/usr/bin/env bash
# run.sbatch PROGRAM MODEL IN OUT [FLAG OF RUN...]
# Answers the batch, or its array task's shard, and requeues itself until every request has a line.
#SBATCH --job-name=lockstep
#SBATCH --cpus-per-task=4
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@90
set -euo pipefail
readonly program=$1 model=$2 input=$3 stopped_early=75
output=$4 flags=("${@:5}") job=$SLURM_JOB_ID

if [[ -n ${LOCKSTEP_SHARDS:-} ]]; then
    output=$output.shard-$SLURM_ARRAY_TASK_ID
    flags+=(--shard "$SLURM_ARRAY_TASK_ID/$LOCKSTEP_SHARDS")
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's plain id stands for the whole array
fi

# The ids of the saved answers. Error lines do not count, since every run writes them anew.
answers() {
    { grep -ahsE '"error": ?null}$' -- "$output" "$output.partial" || true; } |
        cut -d '"' -f 4 | sort -u
}

earlier=$(answers)
status=0
# Ranks choose their own cores. Killing the others as rank 0 exits would hide its status.
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none \
    --kill-on-bad-exit=0 --wait=60 \
    "$program" run --model "$model" -i "$input" -o "$output" "${flags[@]}" || status=$?
((status == stopped_early)) || exit "$status"

added=$(comm -13 <(echo "$earlier") <(answers) | wc -l)
if ((added == 0)); then
    echo "this allocation finished no request, so another would not either; raise --time" >&2
    exit 1
fi
echo "this allocation finished $added requests; requeueing for the rest" >&2
scontrol requeue "$job"
exit "$stopped_early"
