"""The `vllm-kvevents` command. Each module parses, calls the library and prints."""
