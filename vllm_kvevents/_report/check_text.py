"""The answer of `check` in sentences, and on one screen. The page uses the same sentences."""

import textwrap
from collections.abc import Iterator

from .._analysis.diagnosis.places import Diff
from .._text import printable
from .breaks import name_of
from .check import Action, Check, Gate
from .tables import UNKNOWN, duration, share

_MOST_ACTIONS = 5
_WIDTH = 100
_CONTEXT_LETTERS = 30


def render(check: Check) -> str:
    """What `check` prints without `--json`."""
    sections = [[printable(f"{hit_rate(check)} {scope(check)}")], []]
    for number, action in enumerate(check.actions[:_MOST_ACTIONS], 1):
        lines = [f"{outcome(action, check)} Concerns {action.whose}.", *map(_diff, action.diffs)]
        lines += [action.how, *follow_up(action, check)]
        head = printable(f"{number}. {action.what}")  # not wrapped, so that a flag can be pasted
        sections[1] += [head, *(_wrapped(line, "   ") for line in lines)]
    if len(check.actions) > _MOST_ACTIONS:
        sections[1].append(f"{len(check.actions) - _MOST_ACTIONS} more gain less. --html has all.")
    sections[0] += [printable(check.verdict)] if check.verdict else []
    sections.insert(0, [printable(line) for line in unseen_lines(check)])
    sections.append([printable(note) for note in further_notes(check)])
    sections.append(list(map(printable, gate_lines(check.gate))) if check.gate else [])
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def unseen_lines(check: Check) -> list[str]:
    """What was not seen or not tried. This comes before any figure."""
    if not check.unseen:
        return []
    return ["This answer is partial:", *(f"- {sentence}" for sentence in check.unseen)]


def further_notes(check: Check) -> list[str]:
    """The notes that `unseen_lines` does not have."""
    return [note for note in check.notes if note not in check.unseen]


def hit_rate(check: Check) -> str:
    """Today's, as a sentence."""
    if check.hit_tokens is None or not check.prompt_tokens:
        return f"Hit rate: {UNKNOWN}."
    return f"Hit rate: {share(check.hit_tokens, check.prompt_tokens)}."


def scope(check: Check) -> str:
    """What that figure is about."""
    requests = "Traffic"
    if check.requests is not None:
        requests = f"{check.requests:,} request{'s' * (check.requests != 1)}"
    over = f" in {duration(check.seconds)}" if check.seconds else ""
    return f"{requests}{over} {check.read_as}."


def outcome(action: Action, check: Check) -> str:
    """The hit rate after an action, and the prefill that it saves."""
    at_most = "at most " * action.at_most
    words = f"{at_most}{action.saved_share:.0%} less prefill"
    if action.hit_tokens is not None and check.prompt_tokens:
        words = f"hit rate {at_most}{share(action.hit_tokens, check.prompt_tokens)}, {words}"
    return f"{words[0].upper()}{words[1:]}."


def follow_up(action: Action, check: Check) -> Iterator[str]:
    """The step that gains only after this one, if there is one."""
    if then := action.then:
        yield f"After that: {then.what[0].lower()}{then.what[1:]}. {outcome(then, check)}"


def gate_lines(gate: Gate) -> Iterator[str]:
    """Its verdict, and the breaks that it blames."""
    verdict = {True: "Passed", False: "Failed", None: "Cannot be judged"}[gate.passed]
    yield f"{verdict}: {gate.reason}."
    for place in gate.breaks:
        cost = f"{place.lost_tokens:,} tokens in {place.requests:,} requests"
        yield f"{'New' if gate.has_baseline else 'Costliest'} break: {name_of(place)}, {cost}."


def _diff(diff: Diff) -> str:
    earlier, this = (_cut(each) for each in (diff.earlier, diff.this))
    before, after = diff.before[-_CONTEXT_LETTERS:], diff.after[:_CONTEXT_LETTERS]
    return f"...{before}[{earlier} -> {this}]{after}..."


def _cut(text: str) -> str:
    return text if len(text) <= _CONTEXT_LETTERS else f"{text[:_CONTEXT_LETTERS]}..."


def _wrapped(line: str, indent: str) -> str:
    return textwrap.fill(
        printable(line),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
