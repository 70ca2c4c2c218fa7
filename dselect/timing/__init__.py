"""What the policies learn about devices: run times, backlogs, health, and the store that keeps them.

The words used here: a *family* is one task, a *case* is one of its keys, a *call* is one request, and a
*profile* is one family on one device. Read each group from its first module down.

How long will a call take?
    model        looks a call up, makes a `forecast` per device, and learns from the outcome
    family       one task's profiles, and the `sizes` of its recent calls
    profile      picks the best evidence: the `case`'s own `series` of timings, or else a `curve` over work,
                 which rests on a `fit`; times the device's `pace`; plus the `link` that data must cross

When should it go elsewhere, in order to learn?
    exploration  trials of devices that might be faster, and second looks when the `rota` says so

Where does it end soonest, given what is in flight? (Earliest finish only.)
    schedule     weighs each device's `backlog` and `affinity`, as far ahead as the `burst` warrants

Besides these, `habit` is a short cut for very short tasks, `archive` carries the model to the `store` and
back, and `health` rests devices that fail.
"""
