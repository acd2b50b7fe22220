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
unset "${!SQUEUE_@}" "${!SCANCEL_@}"  # a user's filters could hide it

patiently() {  # calls to a busy controller time out
    for _ in {1..10}; do "$@" && return 0; sleep 2; done
    return 1
}
preempted() { [[ $(patiently squeue --noheader --jobs "$task" --Format PreemptTime) =~ [0-9] ]]; }
on_warning() {
    warned=1
    # Under a short limit it comes so soon that the task would have no time to train.
    ((SECONDS >= 480)) || preempted || return 0
    patiently scancel --signal=TERM "$task" || true  # reaches the task's steps, and not this script
    wait
    if ! preempted && (($(moemix saved "${run[@]}") == began)); then  # the next try would end alike
        echo "moemix: nothing was saved in this task's time, so it is not requeued" >&2
        exit 1
    fi
    patiently scontrol requeue "$task"
    exit 0
}
trap on_warning USR1
trap 'trap "" USR1; wait; exit 143' TERM  # Slurm is ending the job, and the ranks get it too

read -ra run < <(sed -n "${SLURM_ARRAY_TASK_ID}p" <<< "$MOEMIX_RUNS")
run=("$@" "${run[@]}")
began=$(moemix saved "${run[@]}")
export NODES=$SLURM_JOB_NUM_NODES
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$((20000 + SLURM_JOB_ID % 10000))
export HEAD

srun --cpus-per-task "$SLURM_CPUS_ON_NODE" "$MOEMIX_SCRIPTS/torchrun.sh" "${run[@]}" &
step=$! warned=1
while ((warned)); do  # a signal ends `wait` early
    warned=0 status=0
    wait "$step" || status=$?
done
# Slurm 22.05 takes a pre-empted job that exits within its grace time as failed, and does not requeue it.
if ((status)) && preempted; then
    patiently scontrol requeue "$task"
fi
exit "$status"
