"""Sends streams: an engine's replays and snapshots, and the relay for existing routers."""
