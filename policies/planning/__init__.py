"""How earliest finish decides. Read each group from its first module down.

What is in flight?
    schedule  each resource's `backlog`, on a `clock`

Where does a task go whose caller is waiting?
    pacer     by finish time and `affinity`, as far ahead as the `burst` warrants

Which enqueued tasks start now?
    planner   makes a `layout` of a `window` of ready tasks, on a `timeline`, by their `costs`; adds `trials`
    pending   keeps the graph's `ranking`, `estimates` and `prices` up to date

Should a placed task go elsewhere?
    mover
"""
