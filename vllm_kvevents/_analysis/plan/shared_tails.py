"""Which prompts are alike inside a block, for an engine with `--prefix-match-unit`.

Such an engine also caches the end of each prompt. Events name only a request's full blocks, so
whether a later prompt has that end too shows only in its hit.
"""

from .prefix_tree import Position
from .workload import Workload


def find_shared_tails(workload: Workload, hit_unit: int) -> None:
    """Set each request's `shared_tail`, from its hit if that reached so far, or else by a guess.

    The guess is that a prompt which goes on from another's last block has all of that prompt. It
    is made if it was right for most of the requests whose hits could tell.
    """
    size = workload.block_size
    tree = workload.tree
    by_entry: dict[tuple[int, Position, int], int] = {}  # by server, last block and end
    open_ends: dict[
        Position, tuple[int, int]
    ] = {}  # by a request's last block: its prompt's end, and its number
    known_to: dict[int, int] = {}
    guesses = []
    score = 0
    for number, request in enumerate(workload.requests):
        if not request.is_routed:
            continue
        path = tree.path(request.prompt)
        known = sum(min(known_to.get(branch, start), end) - start for branch, start, end in path)
        hit = request.hit_tokens
        before = open_ends.pop(tree.cut(request.prompt, known), None)
        before = before if before and before[0] < request.prompt_tokens else None
        owner = by_entry.get((request.server, tree.cut(request.prompt, hit // size), hit))
        if owner is not None:
            request.shared_tail, request.tail_of = hit, owner
        if before and request.server == workload.requests[before[1]].server and hit >= known * size:
            score += 1 if hit >= before[0] else -1
        if before and before[0] > request.shared_tail:
            guesses.append((request, before))
        last = (request.prompt_tokens - 1) // hit_unit * hit_unit
        by_entry[request.server, tree.cut(request.prompt, last // size), last] = number
        if before or known < request.end[1]:  # its last block is its session's own
            open_ends[request.end] = (last, number)
        for branch, _, end in tree.path(request.end):
            known_to[branch] = max(end, known_to.get(branch, 0))
    for request, before in guesses if score >= 0 else ():
        request.shared_tail, request.tail_of = before
