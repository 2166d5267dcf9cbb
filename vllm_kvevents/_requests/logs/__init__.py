"""Logs of requests, with their prompts as text or as token ids."""
