"""A Ray cluster on loopback, with two idle actors."""

import os

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import ray
from worker import idle, report, task


@ray.remote(num_cpus=0)
class Actor:
    def start(self):
        task()


ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _temp_dir="/dev/shm/ray")
actors = [Actor.remote() for _ in range(2)]
ray.get([actor.start.remote() for actor in actors])
report("parent")
idle()
