"""Replays a plan's requests on vLLM's own scheduler, with no model and no prompts."""
