"""KV cache events from vLLM that say why each block was stored."""
