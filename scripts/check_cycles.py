"""Fails if any of dselect's modules import each other in a circle, be it only for typing or in a function."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("dselect", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as cycle:
    sys.exit("these imports run in a circle: " + " -> ".join(reversed(cycle.args[1])))
print(f"No import circle among {len(imports)} modules.")
