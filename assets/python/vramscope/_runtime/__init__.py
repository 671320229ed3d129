"""The interpreter: its threads, collector, stacks and heap, and how to use them without the job noticing.

This is the lowest layer, and imports no other. Every attached Python loads `log` at its start, so this file
imports nothing.
"""
