"""A scheduler that lists the modules which its process has imported since it was built."""

import os
import sys
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class ListingScheduler(Scheduler):
    def __init__(self, *args, **kwargs):
        self._earlier_modules = set(sys.modules)  # vLLM's, the sandbox's and the entry point's
        super().__init__(*args, **kwargs)

    def _free_request(self, *args, **kwargs):
        imported = set(sys.modules) - self._earlier_modules
        Path(os.environ["MODULE_LIST"]).write_text("\n".join(imported))
        return super()._free_request(*args, **kwargs)
