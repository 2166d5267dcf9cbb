"""What a pool's stores say that the pool itself does not know."""

from dataclasses import dataclass, field

from .admissions import Admissions
from .describe import Description


@dataclass(frozen=True)
class EngineContext:
    """The defaults are those of a pool that has no scheduler."""

    reuse_has_tokens: bool = True
    description: Description | None = None
    admissions: Admissions = field(default_factory=lambda: Admissions(live_requests=()))
