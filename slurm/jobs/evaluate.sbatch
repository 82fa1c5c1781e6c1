#!/usr/bin/env bash
# evaluate.sbatch PROGRAM FLAG-OF-SERVE... -- COMMAND...
# Runs COMMAND beside rank 0 once the server is ready, with its address in place of {url}.
#SBATCH --job-name=lockstep-evaluate
#SBATCH --cpus-per-task=4
set -euo pipefail
readonly program=$1
flags=()
for ((at = 2; at <= $#; at++)); do
    [[ ${!at} != -- ]] || break
    flags+=("${!at}")
done
readonly words=("${@:at+1}")

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none \
    --kill-on-bad-exit=0 --wait=60 \
    "$program" serve --port 0 "${flags[@]}" --url-file "$scratch/url" &
readonly server=$!
until [[ -e $scratch/url ]]; do
    if ! kill -0 "$server" 2>/dev/null; then
        wait "$server"
        exit 1
    fi
    sleep 0.2
done

url=$(<"$scratch/url")
status=0
OPENAI_BASE_URL=$url/v1 OPENAI_API_KEY=${LOCKSTEP_API_KEY:-none} "${words[@]//'{url}'/$url}" ||
    status=$?
kill -USR1 "$server" || true # it may have failed, which its status then tells
wait "$server" || ((status != 0)) || status=1
exit "$status"
