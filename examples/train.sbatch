#!/bin/bash
# Qwen3.6-27B on two nodes of eight GPUs, resuming by itself after pre-emption or at the time limit.
#
#   sbatch examples/train.sbatch /shared/answers.jsonl /shared/runs/qwen3.6-27b
#
# This script has not been run on a Slurm cluster. Its syntax is checked, and its signals are tested against stand-ins.
#
# Submit it from an environment that has draftline. Both paths must be on a shared file system with working flock.
# Write the answers first, with `draftline regenerate`.

#SBATCH --job-name=draftline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300

set -u
data=${1:?give the data and the run folder}
out=${2:?give the data and the run folder}

# The network interface that connects the nodes (`ip -brief address` lists them). Left to itself, gloo takes the
# address of the host name, which is often a loopback one.
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-eth0}
export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-$GLOO_SOCKET_IFNAME}

# On SIGTERM the run ends its step and saves. torchrun kills it after 30 seconds unless it reads this variable, as that
# of torch 2.13 does. A run that torchrun or Slurm kills first loses the ten minutes or less since its last checkpoint.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240

# Pre-emption sends SIGTERM to the ranks and to this script, and Slurm requeues the job. The script only has to wait.
trap : TERM

# Five minutes before the time limit, SIGUSR1 reaches this script alone. It stops the ranks, and requeues the job.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The same command resumes the run, so a requeued job needs no other.
srun --kill-on-bad-exit=0 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    -m draftline train --target Qwen/Qwen3.6-27B --data "$data" --out "$out" \
    --target-ranks 10 --drafter-ranks 6 &
step=$!

# A trapped signal ends a `wait` early.
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
status=$?

if $out_of_time && [ "$status" -ne 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
