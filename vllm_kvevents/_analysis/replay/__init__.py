"""Replays a workload under a setup: on a quick model of the cache, or on vLLM's own scheduler."""
