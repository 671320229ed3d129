"""Explains a job's out-of-memory errors. `docs/oom.md` specifies the report.

`handoff` stops the failing thread and wakes the agent's, where `recorder` gathers the facts from `stacks`,
`survey` and `inspection`. `causes` and `advice` judge them, `summary` lays them out, and `store` keeps them.
`endings` notices that the job is exiting, and `errors` whether that is for lack of memory. `secrets` masks what a
report must not quote. The sentences that the executable shares are in `wording`.
"""
