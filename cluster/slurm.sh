#!/usr/bin/env bash
# Run one rollcast command on a Ray cluster that spans the allocation. With the virtual env active:
#   sbatch cluster/slurm.sh train my.yaml --out /shared/runs/first
#   sbatch cluster/slurm.sh resume /shared/runs/first
# For GPUs, add --gpus-per-node=N after `sbatch`. The nodes need NVIDIA's driver 580 or later.
#SBATCH --job-name=rollcast
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@60
set -euo pipefail

export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head="${nodes[0]}:$((20000 + SLURM_JOB_ID % 10000))"

# Slurm 22.05's srun does not inherit --cpus-per-task, and may bind the whole node to one CPU.
start() {
  srun --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --nodelist="$1" \
    ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" "${@:2}" &
}

wait_for_nodes() {
  for _ in $(seq 60); do
    if timeout 20 python -c '
import sys, ray
ray.init(sys.argv[1], logging_level="ERROR")
sys.exit(sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]))' "$head" "$1" 2>/dev/null; then
      return
    fi
    sleep 2
  done
  echo "Fewer than $1 Ray nodes have started." >&2
  exit 1
}

start "${nodes[0]}" --head --port="${head##*:}" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  start "$node" --address="$head"
done
wait_for_nodes "${#nodes[@]}"

# In place of this shell, so that Slurm's early TERM makes the run save. Slurm then ends the nodes.
exec rollcast "$@" --address "$head"
