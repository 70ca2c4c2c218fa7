"""What the learning policies know about run times.

A *family* is one task, a *case* is one of its keys, and a *profile* is one family on one resource, in one
variant. A *decision* follows one call. Read each group from its first module down.

How long will a call take?
    model        looks a call up, makes a `forecast` per profile, and learns from the outcome
    family       one task's profiles, and the `sizes` of its recent calls
    profile      picks the best evidence: the `case`'s own `series` of timings, or else a `curve` over work,
                 which rests on a `fit`; times the resource's `speed_factor`
    transfers    what it takes to get the call's data there
    failures     where it keeps failing

When should it go elsewhere, in order to learn?
    exploration  trials of resources that might be faster, and second looks when `rechecks` says so

What should a plan assume, where timings are few or erratic?
    pooling      draws them towards other resources', by as much as the task's `scatter` warrants

`standing_choice` spares very short tasks most of this.
"""
