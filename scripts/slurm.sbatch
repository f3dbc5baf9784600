#!/usr/bin/env bash
# An example for Slurm, which has never been run on a cluster. From a shared folder, with the environment active:
#
#     sbatch scripts/slurm.sbatch experiment=gpt2_124m data.path=corpus parallel.dp=16
#
# Without an experiment, the job trains in bf16 at length 1,024 with passes=fast, unless its overrides say otherwise.
# Fifteen minutes before its time limit it saves and requeues itself, and then goes on in the same run folder.
# --requeue only permits that, and lets Slurm do the same after a node fails or the job is pre-empted.
# To go on in a new job, add run.dir=runs/OLD_JOB_ID.
#
#SBATCH --job-name=meshwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# The seconds that the last step and its save may take. Keep them a minute or two below those of --signal.
# The torchrun of torch 2.11 ignores this, and always allows 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-780}

defaults=(passes=fast passes.amp.dtype=bf16 data.seq_len=1024)
for override in "$@"; do
  if [[ $override =~ ^\+*experiment= ]]; then defaults=(); fi
done
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

out_of_time=false
stop_the_ranks() {
  out_of_time=true
  scancel --signal=TERM "$SLURM_JOB_ID" || true # this reaches torchrun; TERM to srun would kill every rank at once
}
trap stop_the_ranks USR1
trap : TERM # on scancel or pre-emption the ranks get it too, and may have time to save if this shell stays

# In the background, as a shell runs no trap during a command. --wait ends an agent that is cut off from the others.
srun --wait="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" \
  torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=gpu --max-restarts=3 \
  --rdzv-backend=c10d --rdzv-endpoint="${hosts%%$'\n'*}:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m meshwright train "run.dir=runs/$SLURM_JOB_ID" checkpoint.resume=auto "${defaults[@]}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done # each signal ends a wait early
status=0
wait "$step" || status=$?

if $out_of_time && ((status)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
