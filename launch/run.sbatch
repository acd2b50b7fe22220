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

task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID  # one task's SLURM_JOB_ID names the whole array
field() { squeue --noheader --jobs "$task" --Format "$1" | xargs; }
save_and_requeue() {
    scancel --signal=TERM "$task"  # reaches the task's steps, and not this script
    wait
    scontrol requeue "$task"
    exit
}
# Under a limit of less than 20 minutes the signal comes too soon: the task could requeue for ever without a step.
trap '' USR1
[[ $(field TimeLimit) =~ ^1?[0-9]:..$ ]] || trap save_and_requeue USR1
trap 'wait; exit 143' TERM  # Slurm is ending the job, and the ranks get it too

read -ra run < <(sed -n "${SLURM_ARRAY_TASK_ID}p" <<< "$MOEMIX_RUNS")
export NODES=$SLURM_JOB_NUM_NODES
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$((20000 + SLURM_JOB_ID % 10000))
export HEAD

srun --cpus-per-task "$SLURM_CPUS_ON_NODE" "$MOEMIX_SCRIPTS/torchrun.sh" "$@" "${run[@]}" &
wait $! || {
    status=$?
    # Slurm takes a pre-empted job that exits within its grace time as failed, and does not requeue it.
    case $(field PreemptTime) in N/A | "") ;; *) scontrol requeue "$task" ;; esac
    exit "$status"
}
