"""How much one launch may do on a GPU. Windows resets one that drives a display and does not yield for 2 s.

The bounds are reasoned from published peak rates. No watchdog has tested them.
"""

from dselect.opencl.limits import Hardware

# For each compute unit, by the size of the type. A weak unit does 5 billion a second in float32, and a
# consumer card's a quarter of that in float64: under half a second. The fastest take milliseconds.
MOST_MULTIPLY_ADDS = {4: 2**31, 8: 2**29}
MOST_STEPS = 2**15  # Of one thread's main loop. A launch cannot be shorter than one work-group's work.


def most_groups(hardware: Hardware, multiply_adds: int, real_bytes: int) -> int:
    """The work-groups in one launch, if each does `multiply_adds`."""
    return hardware.compute_units * max(1, MOST_MULTIPLY_ADDS[real_bytes] // multiply_adds)
