"""AutoTunePolicy: the resource that runs this task fastest, learned from the tasks themselves.

Two devices are simulated by sleeping: one starts at once, and the other is slow to start but fast after that.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import dselect as ds

with ThreadPoolExecutor(1) as near, ThreadPoolExecutor(1) as far:

    def process(items):
        time.sleep(items * 2e-5 if ds.current_resource() is near else 0.004 + items * 1e-6)

    # `work` lets what is learned at one size carry over to the others.
    task = ds.Task("process", cpu=process, work=lambda items: items)

    with ds.AutoTunePolicy({"near": near, "far": far}) as policy:
        for items in (10, 1000):
            chosen = Counter()
            for _ in range(16):
                job = policy.submit(task, items)
                job.result()
                chosen["near" if job.resource is near else "far"] += 1
            print(f"{items} items: {dict(chosen)}")
        print(job.explain())
