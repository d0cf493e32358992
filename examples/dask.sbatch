#!/usr/bin/env bash
# Recalibrate on a Dask cluster that lasts as long as this job. Anyone who reaches the port can run code as you.
#SBATCH --job-name=calib
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00
set -euo pipefail
export PATH=/opt/calib/.venv/bin:$PATH POLARS_MAX_THREADS=1
export SCHEDULER="tcp://$SLURMD_NODENAME:8786"
trap 'kill $(jobs -p)' EXIT

dask scheduler --host "$SLURMD_NODENAME" --port 8786 --no-dashboard --dashboard-address 127.0.0.1:0 \
    --scheduler-file "scheduler-$SLURM_JOB_ID.json" &
until [[ -s "scheduler-$SLURM_JOB_ID.json" ]]; do sleep 1; done

# shellcheck disable=SC2016 # each node expands these itself
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c 'dask worker "$SCHEDULER" --host "$SLURMD_NODENAME" \
    --nworkers "$SLURM_CPUS_PER_TASK" --nthreads 1 --memory-limit 0 --no-dashboard --dashboard-address 127.0.0.1:0' &

calib recalibrate /data/traces --out /srv/calib/report --gate --db /srv/calib/calib.duckdb --scheduler "$SCHEDULER"
