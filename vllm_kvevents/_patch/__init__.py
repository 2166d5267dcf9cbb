"""Puts the labelling into a vLLM tree. This reads vLLM's source, and never imports vLLM."""
