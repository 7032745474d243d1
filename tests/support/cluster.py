"""A real Ray cluster of several nodes on this machine."""

import os
import sys
from contextlib import contextmanager

from tests.support.servers import free_port

NODE = {"num_cpus": 1, "object_store_memory": 80 << 20, "memory": 4 << 30}


@contextmanager
def ray_cluster(dashboard=False, **head):
    from ray.cluster_utils import Cluster

    # A job's entrypoint is `python -m reshard`.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    checks = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000, "health_check_failure_threshold": 4}
    port = free_port()
    head = NODE | {"include_dashboard": dashboard, "dashboard_host": "127.0.0.1", "dashboard_port": port} | head
    cluster = Cluster(initialize_head=True, head_node_args=head | {"_system_config": checks})
    cluster.dashboard = f"http://127.0.0.1:{port}"
    try:
        yield cluster
    finally:
        cluster.shutdown()
