"""Names what keeps PyTorch's live tensors alive. `report.explain` is the way in.

It runs on the agent's thread while the job goes on, and runs none of the job's code.

The first import of this folder sets `vramscope.holders`, so a function of that name must be defined after it.
"""
