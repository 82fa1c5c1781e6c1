#!/usr/bin/env bash
# scaling.sbatch PROGRAM SWEEP FLAG-OF-SWEEP...
#SBATCH --job-name=lockstep-scaling
#SBATCH --cpus-per-task=4
set -euo pipefail

LOCKSTEP=$1 exec "${@:2}" --ranks $((SLURM_JOB_NUM_NODES * SLURM_NTASKS_PER_NODE))
