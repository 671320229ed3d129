"""Names what keeps a job's live memory alive, without running any of the job's code.

`report`, `growth` and `tidy` are the ways in. Each has a `scanner` pause the job for a `scan`, which goes:

1. `roots` lists the variables, and `search` finds the objects between them and GPU memory, which are called leads.
   If memory is still missing, `full_search` and `unreached` go through every other object.
2. `walk` makes a graph of the leads, with a `steps.Step` on each edge.
3. `paths` gives each node its shortest path, and `references` finds what must be deleted to free each tensor.
4. `rows` groups the allocator's blocks by those references, `names` extends their paths, and `advice` explains them.

This file imports nothing, as every attached Python loads it at its start.
"""
