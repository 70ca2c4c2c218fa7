"""Helpers for testing the learning policies on a virtual clock."""

from collections import Counter

import dselect as ds
from dselect.testing import SimulatedDevice, Simulator


def simulated_task(name="job", **options):
    return ds.Task(name, **options).extend(simulated=lambda device, *args: device.name)


PLAIN = simulated_task()
SIZED = simulated_task("sized", work=lambda size: size)


def devices(**seconds):
    return [SimulatedDevice(name, each) for name, each in seconds.items()]


class Rig:
    """A policy on simulated devices. Its methods return the names of those that ran the tasks."""

    def __init__(self, policy_class, devices, *, noise=0.03, seed=0, simulator=Simulator, **options):
        self.simulator = simulator(devices, noise=noise, seed=seed)
        self.devices = self.simulator.resources
        self.policy = policy_class(self.devices, backend=self.simulator, **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.simulator.drain()
        self.policy.close()

    def run(self, task=PLAIN, *args):
        submission = self.simulator.place(self.policy, task, *args)
        self.simulator.drain()
        submission.exception()
        return submission.resource.name

    def repeat(self, count, task=PLAIN, *args):
        return [self.run(task, *args) for _ in range(count)]

    def burst(self, task, arguments):
        submissions = [self.simulator.place(self.policy, task, each) for each in arguments]
        self.simulator.drain()
        return Counter(each.resource.name for each in submissions)

    def enqueue(self, task, arguments):
        submissions = [self.policy.enqueue(task, each) for each in arguments]
        self.simulator.drain()
        return Counter(each.resource.name for each in submissions)

    @property
    def seconds(self):
        return Simulator.now(self.simulator)
