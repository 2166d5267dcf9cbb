"""Replays recorded or traced requests under other settings."""
