#!/usr/bin/env bash
# Trains under SLURM, and goes on from its checkpoint after a pre-emption or the time limit. From the checkout's top,
# with easgd's environment active:
#
#   sbatch --nodes 2 --gpus-per-node 4 launch/slurm.sbatch +experiment=lstm [key=value ...]
#
# There is a rank for each GPU, or WORKERS_PER_NODE.
# Add easgd.island=ddp or easgd.island=fsdp2, and each node's GPUs are one worker.
#
#SBATCH --job-name easgd
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@90
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))

# SLURM sends TERM on pre-emption, and then requeues the job itself. USR1 is the warning of the time limit, which
# it does not requeue for. Either way the workers get TERM, and save.
out_of_time=false
trap 'out_of_time=true; scancel --signal TERM "$SLURM_JOB_ID"' USR1
trap : TERM

# By default torchrun kills its workers 30 s after the signal, which would waste two thirds of the warning.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-80}

# Under --exclusive, SLURM_GPUS_ON_NODE counts all of a node's GPUs. SLURM_GPUS_PER_NODE is [type:]count as asked for.
gpus=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}

srun --whole "${NODE_SCRIPT:-launch/node.sh}" "$head:$port" "$SLURM_JOB_NUM_NODES" \
  "${WORKERS_PER_NODE:-${gpus##*:}}" "$@" &
step=$!
# A trapped signal ends a wait early.
while status=0; wait "$step" || status=$?; kill -0 "$step" 2>/dev/null; do :; done

if $out_of_time && ((status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
