#!/usr/bin/env bash
# Starts this node's workers of a job on several nodes. Run it on each, with the same arguments:
#
#   launch/node.sh HEAD_HOST:PORT NODES RANKS_PER_NODE +experiment=lstm [key=value ...]
#
# The head is one of the nodes, and must stay up. NODES may be a range, such as 1:3, for nodes that come and go.
# NODE_ADDRESS is where the others reach this node, if that is not its address towards the head.
# Each rank is a worker. With easgd.island=ddp or easgd.island=fsdp2, a node's ranks are one.
# It waits HEAD_WAIT seconds (300) for the head to start, and gives up after MAX_RESTARTS failures (10).
set -euo pipefail
if (($# < 4)) || [[ $1 != *:* ]]; then
  sed -n '2,9s/^# \{0,1\}//p' "$0" >&2
  exit 2
fi

# A mistyped setting is reported now, and not again after each restart.
python3 -m easgd.train "${@:4}" --cfg > /dev/null

# torchrun goes by this node's host name, which often means loopback here, or nothing to the others.
place=$(python3 - "${1%:*}" "${1##*:}" "${NODE_ADDRESS:-}" "${HEAD_WAIT:-300}" <<'PYTHON'
import socket, sys, time

head, port, given, patience = sys.argv[1:]
began, has_warned = time.monotonic(), False
while True:
    try:
        target = socket.gethostbyname(head)
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((target, 9))  # this asks the routing table, and sends nothing
            own = probe.getsockname()[0]
        # A head whose name means loopback to itself can only give the name by which the others know it.
        own = given or (head if own.startswith("127.") else own)
        if not (is_head := own in (head, target)):
            socket.create_connection((target, int(port)), 5).close()
        break
    except OSError as error:
        problem = (
            f"node.sh: cannot reach the head at {head}:{port} ({error.strerror or error}). Check that node.sh runs "
            f"there, and that no firewall is between. If this is the head, set NODE_ADDRESS={head}."
        )
    if time.monotonic() - began > float(patience):
        sys.exit(problem)
    if time.monotonic() - began > 20 and not has_warned:
        print(problem, f"Trying for up to {patience} s.", file=sys.stderr)
        has_warned = True
    time.sleep(1)
print(own, int(is_head))
PYTHON
)
read -r address is_head <<<"$place"

# With torchrun's shared store, a node that joins later waits for an address that is never published again.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nnodes "$2" --nproc-per-node "$3" --max-restarts "${MAX_RESTARTS:-10}" --local-addr "$address" \
  --rdzv-backend c10d --rdzv-endpoint "$1" --rdzv-conf "is_host=$is_head,last_call_timeout=5" \
  -m easgd.train "${@:4}"
