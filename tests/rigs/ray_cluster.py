"""Search on two Ray nodes and kill one on the way. Run inside a network namespace; prints the report."""

import json
import sys
import threading
import time

import own_space
import ray
from ray.cluster_utils import Cluster

import compressnas
from compressnas.files import cache_folder


def kill_a_node():
    while sum(path.read_text().count("architecture") for path in cache_folder("journals").iterdir()) < 6:
        time.sleep(0.02)
    cluster.remove_node(second, allow_graceful=False)


node = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
second = cluster.add_node(**node)
killer = threading.Thread(target=kill_a_node, daemon=True)
killer.start()
try:
    options = json.loads(sys.argv[2])
    result = compressnas.search(own_space.sound, data=sys.argv[1], ray=cluster.address, **options)
    assert len(cluster.worker_nodes) == 0
    print(json.dumps(result.report))
finally:
    ray.shutdown()
    cluster.shutdown()
