"""One Ray node, made as `ray.cluster_utils` makes it. Arguments: PORT ROLE CPUS GPUS FOLDER.

`ray start` adds no node to a cluster under the variables that keep Ray on loopback, and
`cluster_utils` alone would give every node this process's variables and working folder.
"""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

port, role, cpus, gpus, folder = sys.argv[1:]
head = role == "head"
place = {"gcs_server_port": int(port)} if head else {"gcs_address": f"127.0.0.1:{port}"}
parameters = RayParams(
    **place,
    node_ip_address="127.0.0.1",
    temp_dir=folder,
    num_cpus=int(cpus),
    num_gpus=int(gpus),
    object_store_memory=200 << 20,
    include_dashboard=False,
    include_log_monitor=False,
    no_monitor=True,
    min_worker_port=0,
    max_worker_port=0,
    dashboard_agent_listen_port=0,
)
node = Node(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)
print("The node is up.", flush=True)
sys.stdin.read()  # it closes however the tests end
os.killpg(0, signal.SIGKILL)
