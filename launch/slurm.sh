#!/usr/bin/env bash
# Submit a study to Slurm: an array of its trunks, an array of its runs, then evaluation and the report.
#
#   NODES=8 GPUS=8 launch/slurm.sh STUDY.yaml [key=value ...]
#
# Prepare the data first. sbatch reads SBATCH_PARTITION, SBATCH_ACCOUNT and SBATCH_TIMELIMIT itself.
set -euo pipefail

MOEMIX_SCRIPTS=$(cd "$(dirname "$0")" && pwd)  # Slurm runs a copy of the job's script, elsewhere
export MOEMIX_SCRIPTS
moemix plan "$@"  # so that bad settings or too little data show now, and not after the queue
after=() jobs=()
for list in --trunks ""; do
    runs=$(moemix runs --left ${list:+"$list"} "$@")  # now, as the study may gain arms while its tasks are queued
    [[ $runs ]] || continue
    job=$(MOEMIX_RUNS=$runs sbatch --parsable --export ALL "${after[@]}" --array "1-$(($(wc -l <<< "$runs")))" \
        --nodes "${NODES:-1}" --gpus-per-node "${GPUS:-8}" "$MOEMIX_SCRIPTS/run.sbatch" "$@")
    jobs=("${job%%;*}" "${jobs[@]}")
    # afterany, so that one diverged run does not hold up the report
    after=(--dependency "afterany:${jobs[0]}")
done
job=$(sbatch --parsable --export ALL "${after[@]}" --job-name moemix-report \
    --gpus-per-node 1 --cpus-per-task 8 --mem 64G \
    --wrap "$(printf 'moemix eval %s && moemix routing %s && moemix report %s' "${*@Q}" "${*@Q}" "${*@Q}")")
# Last first, since each starts when the one before it has ended in any way.
echo "Submitted. To stop the study: scancel ${job%%;*} ${jobs[*]}"
