#!/usr/bin/env bash
#SBATCH --job-name=ttme --time=24:00:00 --requeue --open-mode=append --signal=B:USR1@300
#SBATCH --nodes=1 --cpus-per-task=16 --gpus=4 --mem=128G
#SBATCH hetjob
#SBATCH --nodes=8 --ntasks-per-node=1 --cpus-per-task=64 --mem=0

# Runs a study on one GPU node, with its programs on 8 x 64 cores. Submit it from the checkout:
#   sbatch examples/slurm.sbatch table1 --arm ttme --arm none
# Slurm requeues no job at its time limit, so this one requeues itself 5 minutes before, and goes on where the last one stopped.
set -euo pipefail
source .venv/bin/activate
export HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0
head=$(hostname):6379
cores=${SLURM_CPUS_PER_TASK_HET_GROUP_1:-64}

# Without this file, a Ray head queries cloud metadata addresses.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' > ~/ray_bootstrap_config.yaml
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
ray start --head --port=6379 --num-cpus=0 --include-dashboard=false --block &
ray_head=$!
until timeout 30 ray status --address="$head" >/dev/null 2>&1; do
  kill -0 "$ray_head" 2>/dev/null && ((SECONDS < 600)) || { echo "error: Ray's head did not start." >&2; exit 1; }
  sleep 2
done
srun --het-group=1 --cpus-per-task="$cores" ray start --address="$head" --num-cpus="$cores" --block &

ttme study "$@" --ray "$head" &
study=$!
trap 'kill "$study"; wait "$study" || true; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
wait "$study"
