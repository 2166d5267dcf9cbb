"""Apps that send agent sessions. All share their tools, and each has at most one fault.

A session's content depends only on its seed, so it can be sent both with its fault and fixed.
Tools and their calls are written into the messages, as models of the ChatML family expect.
"""

import json
import random
import tomllib
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

TEXTS = tomllib.loads(Path(__file__).with_name("texts.toml").read_text())
TURNS = 10
SYSTEM = "message 1 (system)"
STUB = "[This result was removed to save space.]"


class Call(NamedTuple):
    """A request, its reply, and the kind and the place of each fault that it has."""

    messages: list[dict]
    reply: str
    faults: list[tuple[str, str | None]] = []  # noqa: RUF012 - it is never changed
    salt: str | None = None


class Turn(NamedTuple):
    """What the model is given, and what it answers."""

    role: str
    content: str
    thought: str
    speech: str
    call: dict | None

    def reply(self, *, thinks=True, separators=None):
        text = f"<think>\n{self.thought}\n</think>\n\n" * thinks + self.speech
        call = json.dumps(self.call, separators=separators)
        return f"{text}\n<tool_call>\n{call}\n</tool_call>" if self.call else text


def say(pick, kind, count=1):
    def blanks():
        numbers = dict(n=pick.randrange(1000, 9999), m=pick.randrange(3, 60))
        return dict(port=pick.choice(TEXTS["ports"]), day=pick.choice(TEXTS["days"]), **numbers)

    return " ".join(each.format(**blanks()) for each in pick.sample(TEXTS[kind], count))


def tool_use(pick):
    """A call and its result. Sessions often read the same files and pages."""
    name = pick.choice(["read_file", "search_wiki", "read_logs"])
    if name == "read_file":
        argument, result = pick.choice(list(zip(TEXTS["paths"], TEXTS["files"], strict=True)))
    elif name == "search_wiki":
        result = pick.choice(TEXTS["documents"])
        argument = result.partition(".")[0].lower()
    else:
        argument = pick.choice(["booking", "payments", "gates"])
        result = "\n".join(f"INFO {say(pick, 'log_lines')}" for _ in range(pick.randint(4, 9)))
    arguments = {TEXTS["tools"][name]["argument"][0]: argument, "limit": pick.randrange(10, 200)}
    return {"name": name, "arguments": arguments}, result


def retrieved(system, number):
    """Three pages of a small handbook for each request. Many share some, and no two share all."""
    choices = list(combinations(TEXTS["documents"], 3))
    random.Random(system).shuffle(choices)
    return map("\n\n".join, choices[number * TURNS :][:TURNS])


def turns(pick, count=TURNS, *, calls_per_question=3, task=None):
    """A tool loop: a question, some calls, an answer, and then a further question."""
    role, content = "user", task or say(pick, "questions")
    for number in range(1, count + 1):
        thought = say(pick, "thoughts", 2)
        if number % (calls_per_question + 1) and number < count:
            call, result = tool_use(pick)
            yield Turn(role, content, thought, say(pick, "remarks"), call)
            role, content = "tool", result
        else:
            yield Turn(role, content, thought, say(pick, "answers", 3), None)
            role, content = "user", say(pick, "follow_ups")


def definition(name, *, is_sorted=False):
    tool = TEXTS["tools"][name]
    argument, meaning = tool["argument"]
    properties = {
        argument: {"type": "string", "description": meaning},
        "limit": {"type": "integer", "description": "The most lines to return."},
    }
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    if is_sorted:
        parameters = json.loads(json.dumps(parameters, sort_keys=True))
    function = {"name": name, "description": tool["description"], "parameters": parameters}
    return json.dumps({"type": "function", "function": function})


def with_tools(system, definitions=None):
    tools = "\n".join(definitions or map(definition, TEXTS["tools"]))
    return f"{system}\n\nYou may call these tools:\n<tools>\n{tools}\n</tools>"


def message(role, content):
    return {"role": role, "content": content}


def conversation(system, past, turn, reply_of=Turn.reply):
    messages = [message("system", system)]
    for each in past:
        messages += message(each.role, each.content), message("assistant", reply_of(each))
    return [*messages, message(turn.role, turn.content)]


def loop(pick, **options):
    """Each turn, with those before it."""
    every = list(turns(pick, **options))
    return [(every[:number], turn) for number, turn in enumerate(every)]


def at(messages, index):
    return f"message {index + 1} ({messages[index]['role']})"


def clock(number, turn):
    seconds = 9 * 3600 + 57 * 60 + 1009 * number + 47 * turn
    return f"2026-03-02 {seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


# Each app yields the calls of its session with that number.


def tool_loop(system, pick, number, faulty):
    for past, turn in loop(pick):
        yield Call(conversation(with_tools(system), past, turn), turn.reply())


def chat_with_retries(system, pick, number, faulty):
    for past, turn in loop(pick, calls_per_question=0):
        messages = conversation(system, past, turn)
        if pick.random() < 0.3:
            yield Call(messages, say(pick, "answers", 2))
        yield Call(messages, turn.reply())


def time_in_each_message(system, pick, number, faulty):
    every = [
        turn._replace(content=f"{turn.content}\n\nIt is now {clock(number, index)}.")
        for index, turn in enumerate(turns(pick))
    ]
    for index, turn in enumerate(every):
        yield Call(conversation(with_tools(system), every[:index], turn), turn.reply())


def retrieval(system, pick, number, faulty):
    for pages in retrieved(system, number):
        asked = message("user", f"{pages}\n\n{say(pick, 'questions')}")
        yield Call([message("system", system), asked], say(pick, "answers", 2))


def summarising_once(system, pick, number, faulty):
    every = list(turns(pick, TURNS + 2))
    summary = say(pick, "answers", 5)
    for index, turn in enumerate(every):
        past = every[:index]
        if index == 8:
            asked = turn._replace(role="user", content="Summarise the work so far.")
            yield Call(conversation(with_tools(system), past, asked), summary)
        if index >= 8:
            past = [every[7]._replace(role="user", content=f"So far: {summary}"), *past[8:]]
        yield Call(conversation(with_tools(system), past, turn), turn.reply())


def trimming_in_large_steps(system, pick, number, faulty):
    for past, turn in loop(pick, count=TURNS + 4):
        kept = past[8:] if len(past) >= TURNS else past
        yield Call(conversation(with_tools(system), kept, turn), turn.reply())


def subagents(system, pick, number, faulty):
    """A helper has a system prompt of its own, or its parent's. Its report is a tool's result."""
    past = []
    role, content = "user", say(pick, "questions")
    for helper in (TEXTS["systems"][-1], system, TEXTS["systems"][-1]):
        task = f"{say(pick, 'questions')} {say(pick, 'thoughts', 2)}"
        call = {"name": "delegate", "arguments": {"task": task}}
        turn = Turn(role, content, say(pick, "thoughts"), say(pick, "remarks"), call)
        yield Call(conversation(with_tools(system), past, turn), turn.reply())
        past.append(turn)
        for its_past, step in loop(pick, count=3, task=task):
            yield Call(conversation(with_tools(helper), its_past, step), step.reply())
        role, content = "tool", step.speech


def clock_first(system, pick, number, faulty):
    for past, turn in loop(pick):
        now = clock(number, len(past)) if faulty else clock(0, 0)
        messages = conversation(with_tools(f"The time is {now}. {system}"), past, turn)
        yield Call(messages, turn.reply(), [("changing_text", SYSTEM)])


def clock_and_trace_id(system, pick, number, faulty):
    for past, turn in loop(pick):
        index = (number, len(past)) if faulty else (0, 0)
        trace = random.Random(str(index)).randbytes(8).hex()
        text = with_tools(f"Now: {clock(*index)}. {system} Quote trace {trace} in any ticket.")
        yield Call(conversation(text, past, turn), turn.reply(), [("changing_text", SYSTEM)] * 2)


def growing_counter(system, pick, number, faulty):
    for past, turn in loop(pick):
        steps = range(len(past) * faulty + 1)
        notes = "".join(f"\n[step {step + 1}: {9000 - 613 * step} tokens left]" for step in steps)
        messages = conversation(with_tools(system) + notes, past, turn)
        yield Call(messages, turn.reply(), [("added_text", SYSTEM)] if past else [])


def rewritten_memory(system, pick, number, faulty):
    """Fixed, it is given with the last message, and stays there."""
    every = [(turn, f"What you remember: {say(pick, 'answers', 3)}") for turn in turns(pick)]
    if not faulty:
        every = [(turn._replace(content=f"{turn.content}\n{text}"), "") for turn, text in every]
    for index, (turn, memory) in enumerate(every):
        past = [each for each, _ in every[:index]]
        messages = conversation(f"{with_tools(system)}\n{memory}", past, turn)
        yield Call(messages, turn.reply(), [("changing_text", SYSTEM)] if past else [])


def cut_tool_results(system, pick, number, faulty):
    for past, turn in loop(pick, calls_per_question=TURNS):
        messages = conversation(with_tools(system), past, turn)
        old = [index for index, each in enumerate(messages) if each["role"] == "tool"][:-3]
        for index in old if faulty else ():
            messages[index] = message("tool", STUB)
        faults = [("trimmed_history", at(messages, index)) for index in old[-1:]]
        yield Call(messages, turn.reply(), faults)


def sliding_window(system, pick, number, faulty):
    for past, turn in loop(pick, calls_per_question=0):
        messages = conversation(with_tools(system), past[-4:] if faulty else past, turn)
        if len(past) <= 4:
            yield Call(messages, turn.reply())
            continue
        first = 2 if past[-5].content == past[-4].content else 1  # a user may repeat a question
        yield Call(messages, turn.reply(), [("trimmed_history", at(messages, first))])


def _changed_reply(system, pick, number, faulty, *, generated, returned):
    for past, turn in loop(pick, calls_per_question=TURNS):
        messages = conversation(with_tools(system), past, turn, returned if faulty else generated)
        faults = [("changed_reply", at(messages, len(messages) - 2))] if past else []
        yield Call(messages, generated(turn), faults)


def _compact(turn):
    return turn.reply(thinks=False, separators=(",", ":"))


def _spaced(turn):
    return turn.reply(thinks=False)


def thinking_dropped_at_a_question(system, pick, number, faulty):
    for past, turn in loop(pick, count=TURNS + 3):
        messages = conversation(with_tools(system), past, turn)
        questions = [index for index, each in enumerate([*past, turn]) if each.role == "user"]
        for index in range(questions[-1] * faulty):
            messages[2 + 2 * index] = message("assistant", _spaced(past[index]))
        is_faulty = turn.role == "user" and past
        faults = [("changed_reply", at(messages, 2 + 2 * questions[-2]))] if is_faulty else []
        yield Call(messages, turn.reply(), faults)


def dropped_reminder(system, pick, number, faulty):
    def reminded(turn):
        return turn._replace(content=f"{turn.content}\n\n{TEXTS['reminder']}")

    for past, turn in loop(pick):
        kept = past if faulty else map(reminded, past)
        messages = conversation(with_tools(system), kept, reminded(turn))
        faults = [("dropped_tail", at(messages, len(messages) - 3))] if past else []
        yield Call(messages, turn.reply(), faults)


def ages_of_messages(system, pick, number, faulty):
    for past, turn in loop(pick):
        messages = conversation(with_tools(system), past, turn)
        for index in range(3, len(messages), 2):
            age = (len(messages) - index) * faulty
            messages[index]["content"] = f"({age} minutes ago) {messages[index]['content']}"
        faults = [("rewritten_history", at(messages, 3))] if len(past) > 1 else []
        yield Call(messages, turn.reply(), faults)


def shuffled_tools(system, pick, number, faulty):
    names = list(TEXTS["tools"])
    for past, turn in loop(pick):
        order = names
        while faulty and order == names:
            order = pick.sample(names, len(names))
        moved = next((ours for ours, was in zip(order, names, strict=True) if ours != was), None)
        messages = conversation(with_tools(system, map(definition, order)), past, turn)
        yield Call(messages, turn.reply(), [("reordered", f"the tool {moved}" if past else None)])
        names = order


def shuffled_keys(system, pick, number, faulty):
    """At each turn, one tool's schema changes its order."""
    names = list(TEXTS["tools"])
    is_sorted = dict.fromkeys(names, False)
    for past, turn in loop(pick):
        name = names[len(past) % len(names)]
        is_sorted[name] ^= bool(faulty and past)
        definitions = [definition(each, is_sorted=is_sorted[each]) for each in names]
        messages = conversation(with_tools(system, definitions), past, turn)
        yield Call(messages, turn.reply(), [("reordered", f"the tool {name}")] if past else [])


def pages_before_instructions(system, pick, number, faulty):
    for pages in retrieved(system, number):
        parts = [pages, TEXTS["instructions"]]
        text = "\n\n".join([*(parts if faulty else parts[::-1]), say(pick, "questions")])
        messages = [message("system", system), message("user", text)]
        yield Call(messages, say(pick, "answers", 2), [("changing_text", at(messages, 1))])


def salt_for_each_request(system, pick, number, faulty):
    for past, turn in loop(pick):
        salt = f"{number}-{len(past)}" if faulty else "tenant"
        messages = conversation(with_tools(system), past, turn)
        yield Call(messages, turn.reply(), [("salt", None)], salt)


HEALTHY = {
    "a tool loop": tool_loop,
    "a chat with retries": chat_with_retries,
    "the time in each message": time_in_each_message,
    "retrieval": retrieval,
    "summarising once": summarising_once,
    "trimming in large steps": trimming_in_large_steps,
    "subagents": subagents,
}
FAULTY = {
    "a clock in the system prompt": clock_first,
    "a clock and a trace id": clock_and_trace_id,
    "a growing counter": growing_counter,
    "a summary that is rewritten each turn": rewritten_memory,
    "retrieved text before the instructions": pages_before_instructions,
    "one old tool result cut each turn": cut_tool_results,
    "the oldest turn dropped": sliding_window,
    "the ages of old messages": ages_of_messages,
    "a reminder that is dropped": dropped_reminder,
    "thinking dropped at once": partial(_changed_reply, generated=Turn.reply, returned=_spaced),
    "thinking dropped at a new question": thinking_dropped_at_a_question,
    "a tool call serialised anew": partial(_changed_reply, generated=_compact, returned=_spaced),
    "a leading space stripped": partial(
        _changed_reply, generated=lambda turn: " " + _spaced(turn), returned=_spaced
    ),
    "shuffled tools": shuffled_tools,
    "shuffled JSON keys": shuffled_keys,
    "a salt for each request": salt_for_each_request,
}
