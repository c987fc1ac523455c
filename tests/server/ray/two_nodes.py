"""A Ray cluster of two nodes on loopback. It prints how to join it, and lasts until its input closes."""

import json
import os
import sys

from serrate.server.ray.cluster import confined

if __name__ == "__main__":
    before = dict(os.environ)
    with confined():
        from ray.cluster_utils import Cluster

        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            cluster.add_node(num_cpus=1)
            variables = dict(os.environ.items() - before.items())
            print(json.dumps({"address": cluster.address, "variables": variables}), flush=True)
            sys.stdin.read()
        finally:
            cluster.shutdown()
