"""Puts the labelling into a vLLM tree. It reads vLLM's source, and never imports it."""
