"""DynamicLoadPolicy: the resource with the fewest tasks in flight. It needs no timings.

The two resources are simulated by sleeping, and the tasks are launchers: plain functions that are handed
the chosen resource, start work on it, and return.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import dselect as ds

with ThreadPoolExecutor(1) as quick, ThreadPoolExecutor(1) as slow:

    def launch(executor):
        return executor.submit(time.sleep, 0.002 if executor is quick else 0.02)

    # Without a capacity, this loop would deal out all 60 tasks evenly before the first had finished.
    with ds.DynamicLoadPolicy({"quick": quick, "slow": slow}, capacity=2) as policy:
        for _ in range(60):
            policy.submit(launch)

for name, stats in policy.stats().items():
    print(f"{name}: {stats.completed} tasks")
