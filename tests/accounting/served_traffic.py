"""Fixed traffic, served on real schedulers with the settings that a test chooses."""

import functools

from tests.accounting.fleet import Settings, chats, questions, serve

MIXED = chats(0, 16, steps_between=10, pause=60) + questions(0, 50, documents=5, steps_between=8)
TRAFFIC = {
    "mixed": sorted(MIXED, key=lambda call: call.step),
    "queue": questions(0, 70, documents=6, steps_between=4),
}
WINDOWED = Settings(1, 900, model="gpt-oss")
QUEUED = Settings(1, 260, seqs=2)


@functools.cache
def run(settings):
    return serve(TRAFFIC["queue" if settings.blocks == QUEUED.blocks else "mixed"], settings)
