"""Names what keeps a job's live memory alive, without running any of the job's code.

`look` takes the steps in turn: `survey` finds the objects that lead to memory while the job runs, `walk` reads
them during a `standstill`, and `paths`, `references` and `rows` make causes of them. `report`, `growth` and
`tidy` are the ways in.

This file imports nothing, as every attached Python loads it at its start.
"""
