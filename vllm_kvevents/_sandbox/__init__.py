"""The real `vllm serve` with only the forward pass replaced."""
