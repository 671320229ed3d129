"""The service that runs inside a job. `watch` waits for a framework to use CUDA, and then starts `service`.

Every attached Python loads `watch` at its start, so this file imports nothing.
"""
