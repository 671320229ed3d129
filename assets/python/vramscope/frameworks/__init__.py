"""An adapter for each framework, and the rules that they share for freeing safely.

`watch` is loaded at the start of every attached Python, so this file imports nothing. No module here
imports a framework: each uses the one that the job has imported.
"""
