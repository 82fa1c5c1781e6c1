#!/usr/bin/env bash
# prepare.sbatch PROGRAM allow|refuse FLAG-OF-RUN...
# Converts the model into the cache and checks the flags and the batch, without holding a GPU.
#SBATCH --job-name=lockstep-prepare
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --time=2:00:00
set -euo pipefail
readonly program=$1 bad_lines=$2

status=0
"$program" run --dry-run "${@:3}" || status=$?
if ((status == 1)); then
    [[ $bad_lines == refuse ]] || exit 0
    echo "the batch was not run; mend these lines, or submit it with --allow-bad-lines" >&2
fi
exit "$status"
