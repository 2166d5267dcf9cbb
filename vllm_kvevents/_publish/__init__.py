"""Sends streams: the publisher, its snapshots, and the relay for existing routers."""
