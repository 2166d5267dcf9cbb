"""vLLM's real scheduler and publisher, stepped by hand. Only the workers' part is played."""

import os

os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1")
