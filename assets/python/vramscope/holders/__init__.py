"""Names what keeps a job's live memory alive, without running any of the job's code.

`scan` holds the job in a `standstill`, during which `look` takes the steps in turn: `survey` finds the objects
that lead to memory, `walk` reads them, and `paths`, `references` and `rows` make causes of them. `report`,
`growth` and `tidy` are the ways in.

This file imports nothing, as every attached Python loads it at its start.
"""
