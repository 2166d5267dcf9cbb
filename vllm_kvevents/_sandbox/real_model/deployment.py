"""A `Deployment` whose engine runs in a child process. Imports nothing from vLLM."""

import contextlib
import os
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._cache.layout import EngineDescription
from ..._errors import UserError
from .. import launch
from ..replay.process import VllmProcess

if TYPE_CHECKING:  # every command imports this module, and few need the analysis
    from ..._requests.modelled import Exchange

_FLAGS_OF_RENDERING = ("--tokenizer", "--chat-template", "--default-chat-template-kwargs")


class ModelOnGpu:
    """A model, one of `GPUS`, and flags of `vllm serve` as they are typed.

    Raises:
        UserError: the model's folder has no config, or no vLLM is installed that could build it.
    """

    def __init__(self, model: str, gpu: str, flags: str) -> None:
        self.model = os.path.expanduser(model)
        self.gpu = gpu
        try:
            self._flags = shlex.split(flags.replace("\\\n", ""))  # a shell's continued lines
        except ValueError as error:
            raise UserError(f"--serve-flags: {error}") from None
        launch.check_real_model(self.model)

    def default_tokenizer(self) -> str:
        """The model, unless it cannot render a log's text as its server would."""
        if launch.lacks_tokenizer(self.model):
            raise UserError(
                f"the log holds prompts as text, and {self.model} has no tokenizer. "
                "Give --tokenizer"
            )
        for flag in _FLAGS_OF_RENDERING:
            if launch.has_flag(self._flags, flag):
                raise UserError(
                    f"{flag} in --serve-flags changes how text is rendered. Start `sandbox MODEL` "
                    "with that flag, and give its URL with --tokenizer"
                )
        return self.model

    @contextlib.contextmanager
    def start(self) -> Iterator["_EngineInChild"]:
        """Start the engine, or raise a `UserError` that says why the model cannot be built."""
        with VllmProcess(f"{__package__}.log_server:LogServer", self.gpu) as child:
            yield _EngineInChild(child, child.call("start", self.model, self._flags))


class _EngineInChild:
    def __init__(self, child: VllmProcess, description: EngineDescription) -> None:
        self._child = child
        self.description = description

    def serve(self, exchanges: list["Exchange"]) -> list[list[bytes]]:
        payloads: list[list[bytes]] = self._child.call("serve", exchanges)
        return payloads
