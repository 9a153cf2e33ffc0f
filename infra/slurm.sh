#!/usr/bin/env bash
# Runs a study on a Ray cluster made of this job's nodes. Submit it from the study's folder, on a
# shared file system, with recombo's environment active. Its arguments go to `recombo run`:
#   sbatch --nodes 2 --gpus-per-node 4 slurm.sh -S train.workers=8
#SBATCH --job-name=recombo
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# On Debian, a node resolves its own name to 127.0.1.1. Another node is then asked.
address_of() {
    local known found
    known=$(scontrol show node "$1" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
    found=$(python -c "$lookup" "${known:-$1}")
    if [[ $found == 127.* && $1 != "${nodes[-1]}" ]]; then
        found=$("${on_node[@]}" --nodelist="${nodes[-1]}" python -c "$lookup" "${known:-$1}")
    fi
    echo "$found"
}
lookup='import socket, sys; print(socket.gethostbyname(sys.argv[1]))'
on_node=(srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
head_ip=$(address_of "${nodes[0]}")
# Two jobs may share a node.
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS="$head_ip:$port"
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled://

# Short, because Ray's socket paths must stay under 107 bytes.
scratch=$(mktemp -d /tmp/rc.XXXXXX)
steps=()
# shellcheck disable=SC2329  # The trap calls it.
clean_up() {
    kill "${steps[@]}" 2> /dev/null || true
    wait
    rm -rf "$scratch"
}
trap clean_up EXIT

# Ray would count the whole node, not the allocation.
allocation=(--block --num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "${SLURM_GPUS_ON_NODE:-0}")

# With this file in its home, the head does not ask cloud metadata addresses where it is.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
"${on_node[@]}" --nodelist="${nodes[0]}" env HOME="$scratch" \
    PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" \
    AWS_SHARED_CREDENTIALS_FILE="${AWS_SHARED_CREDENTIALS_FILE:-$HOME/.aws/credentials}" \
    ray start --head --node-ip-address "$head_ip" --port "$port" --temp-dir "$scratch" \
    --include-dashboard false "${allocation[@]}" &
steps+=($!)
until (: < "/dev/tcp/$head_ip/$port") 2> /dev/null; do
    kill -0 "${steps[0]}"
    sleep 1
done
for node in "${nodes[@]:1}"; do
    "${on_node[@]}" --nodelist="$node" ray start --address "$RAY_ADDRESS" \
        --node-ip-address "$(address_of "$node")" "${allocation[@]}" &
    steps+=($!)
done

python - "${#nodes[@]}" "$head_ip" << 'WAIT_FOR_NODES'
import sys, time, ray

deadline = time.monotonic() + 300
while True:
    try:
        ray.init(address="auto", _node_ip_address=sys.argv[2], ignore_reinit_error=True)
        if sum(node["Alive"] for node in ray.nodes()) >= int(sys.argv[1]):
            break
    except ConnectionError:
        pass
    if time.monotonic() > deadline:
        sys.exit("Not every node joined the Ray cluster.")
    time.sleep(1)
WAIT_FOR_NODES

recombo run -S cluster.address=auto "$@" &
run=$!
is_out_of_time=false
trap 'is_out_of_time=true; kill "$run"' USR1
# Slurm requeues a preempted job by itself.
trap 'kill "$run"' TERM

status=0
wait "$run" || status=$?
# A signal ends the first wait early.
while kill -0 "$run" 2> /dev/null; do
    wait "$run" && status=0 || status=$?
done
if [ "$is_out_of_time" = true ] && [ "$status" != 0 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
