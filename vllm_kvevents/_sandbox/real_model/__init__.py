"""vLLM's own start-up for a real model, with no GPU and no weights.

vLLM's CUDA platform picks the attention backends, and the model is built on torch's meta device,
where tensors have shapes and no memory. vLLM then groups the layers and plans the pool as usual.
"""
