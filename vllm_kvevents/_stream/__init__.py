"""Following, mirroring and publishing event streams. Imports neither vLLM nor torch."""
