#!/usr/bin/env bash
# What the scripts that submit jobs share. They source it, and set `usage` first.
set -euo pipefail

folder=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
readonly folder

explain() {
    cat <<END
usage: ${usage:?}

  --gpus-per-node=[TYPE:]N  one rank for each GPU
  --ntasks-per-node=N       ranks on a node, for a job without GPUs
  --cpu-job=OPTION          an sbatch option for a batch's jobs that convert, check and merge
  --allow-bad-lines         run a batch even if the check finds bad lines
  --NAME[=VALUE]            any other sbatch option, such as --time=4:00:00 or --partition=gpu

Prints the id of the last job. LOCKSTEP names the program, if it is not beside these scripts.
END
}

refuse() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 2
}

# require_count WHAT WORD
require_count() {
    case $2 in -h | --help) explain && exit ;; esac
    [[ $2 =~ ^[1-9][0-9]*$ ]] || refuse "$1 must be a number above 0, not '$2'; see --help"
}

find_program() {
    local place places=("$folder/../build/lockstep" "$folder/../../../bin/lockstep" lockstep)
    [[ -z ${LOCKSTEP:-} ]] || places=("$LOCKSTEP")
    for place in "${places[@]}"; do
        if place=$(command -v "$place"); then
            realpath "$place"
            return
        fi
    done
    refuse "cannot find the lockstep program; build it, or set LOCKSTEP to its path"
}

read_option() {
    case $1 in
    -h | --help) explain && exit ;;
    --allow-bad-lines) bad_lines=allow ;;
    --cpu-job=*) cpu_options+=("${1#*=}") ;;
    --account=*) cpu_options+=("$1") run_options+=("$1") ;;
    --ntasks-per-node=*) ranks=${1#*=} ;;
    --gpus-per-node=*)
        ranks=${ranks:-${1##*[=:]}}
        # This binds nothing. Adding --gpu-bind=none would unset CUDA_VISIBLE_DEVICES in Slurm
        # 22.05, and so show the ranks other jobs' GPUs.
        run_options+=("$1")
        ;;
    --gpus=* | --gpus-per-task=* | --gpu-bind=* | --gres=gpu*)
        refuse "use --gpus-per-node=N in place of $1, so that ranks can reach each other's GPUs"
        ;;
    --*) run_options+=("$1") ;;
    *) refuse "write sbatch's options in their long form, --NAME=VALUE, in place of $1" ;;
    esac
}

# Sets ranks and the options of each kind of job, and leaves the other words in operands.
read_options() {
    ranks='' bad_lines=refuse cpu_options=() run_options=()
    while [[ ${1:-} == -?* ]]; do
        read_option "$1"
        shift
    done
    operands=("$@")
}

# require_operands COUNT NAMES checks that only flags follow them, and sets program.
require_operands() {
    ((${#operands[@]} >= $1)) || refuse "give $2; see --help"
    [[ ${operands[$1]:--} == -* ]] ||
        refuse "'${operands[$1]}' follows $2; write options as --NAME=VALUE"
    [[ -n $ranks ]] || refuse "give --gpus-per-node=N, or --ntasks-per-node=N to run without GPUs"
    require_count "the ranks of a node" "$ranks"
    program=$(find_program)
}

# For a batch: also sets model, input, output and flags.
read_arguments() {
    read_options "$@"
    require_operands 3 "MODEL, IN and OUT"
    model=${operands[0]} input=${operands[1]} output=${operands[2]} flags=("${operands[@]:3}")
    [[ -f $input && -r $input ]] || refuse "$input is not a file that can be read"
    [[ $output != - && -w $(dirname -- "$output") ]] || refuse "$output cannot be written"
    [[ " ${flags[*]} " != *" --overwrite"[\ =]* ]] ||
        refuse "--overwrite would discard the results at each requeue; remove $output instead"
}

# submit WHAT SBATCH-ARGUMENT... prints the job's id.
submit() {
    local id
    id=$(sbatch --parsable --kill-on-invalid-dep=yes "${@:2}") || return
    echo "job ${id%%;*} $1" >&2
    echo "${id%%;*}"
}

# submit_alone WHAT JOB ARGUMENT... submits one of jobs/, to one node unless an option says more.
submit_alone() {
    submit "$1" --nodes=1 --ntasks-per-node="$ranks" "${run_options[@]}" \
        "$folder/jobs/$2.sbatch" "$program" "${@:3}"
}

submit_preparation() {
    submit "converts and checks" "${cpu_options[@]}" "$folder/jobs/prepare.sbatch" \
        "$program" "$bad_lines" --model "$model" -i "$input" -o "$output" "${flags[@]}"
}

# submit_run SBATCH-OPTION... submits the preparation too.
submit_run() {
    local preparation
    preparation=$(submit_preparation) || return
    submit "answers $input" --dependency="afterok:$preparation" --ntasks-per-node="$ranks" \
        "${run_options[@]}" "$@" "$folder/jobs/run.sbatch" \
        "$program" "$model" "$input" "$output" "${flags[@]}" || {
        scancel "$preparation"
        return 1
    }
}

# submit_merge ARRAY-ID SHARDS
submit_merge() {
    submit "merges the shards into $output" --dependency="afterok:$1" "${cpu_options[@]}" \
        "$folder/jobs/merge.sbatch" "$program" "$output" "$2"
}
