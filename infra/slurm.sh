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
# The job's total would make each step ask one node for all the GPUs.
unset SLURM_GPUS
on_node=(srun --overlap --nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
head_ip=$(address_of "${nodes[0]}")
# Two jobs may share a node.
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS="$head_ip:$port"
# Ray stops only after the study has, so there is no work for it to finish.
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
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

# Ray would count the whole node, not the allocation. The store for its objects gets a fifth.
allocation=(--num-cpus "$SLURM_CPUS_PER_TASK" --num-gpus "${SLURM_GPUS_ON_NODE:-0}")
mebibytes=${SLURM_MEM_PER_NODE:-$((${SLURM_MEM_PER_CPU:-0} * SLURM_CPUS_PER_TASK))}
if ((mebibytes)); then
    bytes=$((mebibytes << 20))
    allocation+=(--memory $((bytes * 4 / 5)) --object-store-memory $((bytes / 5)))
fi
# The head shares its node with a worker, and other jobs may too.
start=(ray start --block --dashboard-agent-listen-port 0 --min-worker-port 0 --max-worker-port 0)

# With this file in its home, the head does not ask cloud metadata addresses where it is. It has
# no cores, so the work runs in your own home, with your caches and credentials.
echo '{}' > "$scratch/ray_bootstrap_config.yaml"
"${on_node[@]}" --nodelist="${nodes[0]}" env HOME="$scratch" \
    PYTHONUSERBASE="${PYTHONUSERBASE:-$HOME/.local}" \
    "${start[@]}" --head --node-ip-address "$head_ip" --port "$port" --temp-dir "$scratch" \
    --include-dashboard false --num-cpus 0 --num-gpus 0 --memory 0 \
    --object-store-memory $((256 << 20)) &
steps+=($!)
until (: < "/dev/tcp/$head_ip/$port") 2> /dev/null; do
    kill -0 "${steps[0]}"
    sleep 1
done

await_nodes() {
    python - "$1" "$head_ip" << 'WAIT'
import sys, time, ray

deadline = time.monotonic() + 300
while not ray.is_initialized() or sum(n["Alive"] for n in ray.nodes()) < int(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit("Not every node joined the Ray cluster.")
    try:
        if not ray.is_initialized():
            ray.init(address="auto", _node_ip_address=sys.argv[2], logging_level="ERROR")
    except ConnectionError:
        pass
    time.sleep(0.2)
WAIT
}
# Two of Ray's nodes that start at once on one machine may pick the same socket.
await_nodes 1
for node in "${nodes[@]}"; do
    "${on_node[@]}" --nodelist="$node" "${start[@]}" --address "$RAY_ADDRESS" \
        --node-ip-address "$(address_of "$node")" "${allocation[@]}" &
    steps+=($!)
    [ "$node" != "${nodes[0]}" ] || await_nodes 2
done
await_nodes $((${#nodes[@]} + 1))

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
