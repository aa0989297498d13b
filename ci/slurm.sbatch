#!/usr/bin/env bash
#SBATCH --job-name=te-conformance
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=00:30:00
#
# Tests every GPU of every node of the job, then names the outliers. The file bad-nodes, beside the
# reports, lists them for `scontrol` or `--exclude`.
#
#   sbatch --nodes=16 --gpus-per-node=8 ci/slurm.sbatch /shared/reports [pytest args]
#
# The nodes need `te-conformance` on their PATH. With IMAGE set, they run it in that container
# image instead (see ci/Dockerfile), which needs Slurm's pyxis plugin.
set -uo pipefail
reports=$(realpath -m "${1:?usage: sbatch ci/slurm.sbatch SHARED_FOLDER [pytest args]}")/$SLURM_JOB_ID
shift
if (($# == 0)); then
  gpus=${SLURM_GPUS_PER_NODE:-1}
  set -- -m fp8 --require=te --require=fp8 "--require=gpus=${gpus##*:}"
fi
mkdir -p "$reports" || exit
scontrol show hostnames >"$reports/hosts"

launch=(srun --kill-on-bad-exit=0 --wait=0 --cpu-bind=none)
if [[ -n ${IMAGE:-} ]]; then
  launch+=("--container-image=$IMAGE" "--container-mounts=$reports:$reports")
fi

# Each node expands its own name.
# shellcheck disable=SC2016
"${launch[@]}" bash -c 'exec te-conformance node "--node-name=$SLURMD_NODENAME" "$@"' - \
  "--report=$reports" "$@"
status=$?
"${launch[@]}" --nodes=1 --ntasks=1 te-conformance fleet "$reports" \
  "--expect=$reports/hosts" "--html=$reports/fleet.html" || status=1
"${launch[@]}" --nodes=1 --ntasks=1 te-conformance fleet "$reports" \
  "--expect=$reports/hosts" --bad-nodes >"$reports/bad-nodes"
exit "$status"
