"""The thread that runs inside a job, and what keeps the job from noticing it.

`service` is the thread. `stdlib`, `capi`, `collector` and `pacer` also serve the other folders, so this
file imports nothing.
"""
