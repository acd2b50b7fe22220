#!/usr/bin/env bash
# One task of the arrays that slurm.sh submits. Ten minutes before its time is up, it saves and requeues.
#SBATCH --job-name=moemix
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@600
#SBATCH --open-mode=append
set -euo pipefail

read -ra run < <(sed -n "${SLURM_ARRAY_TASK_ID}p" <<< "$MOEMIX_RUNS")
export NODES=$SLURM_JOB_NUM_NODES
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$((20000 + SLURM_JOB_ID % 10000))
export HEAD

srun --cpus-per-task "$SLURM_CPUS_ON_NODE" "$MOEMIX_SCRIPTS/torchrun.sh" "$@" "${run[@]}" &
step=$!

save_and_requeue() {
    local task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # one task's SLURM_JOB_ID names the whole array
    scancel --signal=TERM "$task"  # reaches the task's steps, and not this script
    wait "$step" || true
    scontrol requeue "$task"
    exit
}
trap save_and_requeue USR1
trap 'wait "$step"' TERM  # pre-emption: the ranks get it too, and Slurm requeues the job itself
wait "$step"
