"""Use two Ray nodes with a pretended GPU each. Run inside a network namespace; prints what it saw as JSON."""

import json
import os
import sys
import threading
import time

import numpy as np
import own_space
import ray
from ray.cluster_utils import Cluster

import compressnas
from compressnas.files import cache_folder
from compressnas.scoring.workers import Evaluator, open_workers
from compressnas.spaces.family import Task

CLIENT_PORT = 10001


def kill_a_node():
    while sum(path.read_text().count("architecture") for path in cache_folder("journals").iterdir()) < 6:
        time.sleep(0.02)
    cluster.remove_node(second, allow_graceful=False)


def processes_from_outside():
    """The ids of the processes in which three candidates are scored, one after another."""
    evaluator = Evaluator(own_space.sound, Task((64,), 10), False, lambda *_: float(os.getpid()), 0, "auto")
    outcomes = []
    with open_workers(evaluator, 1, f"ray://127.0.0.1:{CLIENT_PORT}", 100) as workers:
        workers.score(np.zeros((3, 3), int), lambda _, outcome: outcomes.append(outcome))
    return [outcome["score"] for outcome in outcomes]


node = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
head = node | {"include_dashboard": False, "ray_client_server_port": CLIENT_PORT}
cluster = Cluster(initialize_head=True, head_node_args=head)
second = cluster.add_node(**node)
threading.Thread(target=kill_a_node, daemon=True).start()
try:
    options = json.loads(sys.argv[2])
    result = compressnas.search(own_space.sound, data=sys.argv[1], ray=cluster.address, **options)
    assert len(cluster.worker_nodes) == 0
    print(json.dumps({"trials": result.report["trials"], "processes": processes_from_outside()}))
finally:
    ray.shutdown()
    cluster.shutdown()
