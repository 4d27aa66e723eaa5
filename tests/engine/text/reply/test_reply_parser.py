"""Replies in every syntax come apart into what they were made of, however they are cut."""

import itertools
import json
import random

import pytest
from counting import lines_run
from replying import ASK, calls_of, encoder_of, ids_of, say, start, tool
from scripted_models import CLOCK, FAMILIES, WEATHER
from tiny_tokenizers import byte_fallback

import verikern as vk
from verikern.engine.runtime.request import Request
from verikern.engine.text.reply.events import (
    AnswerText,
    CallArguments,
    CallClosed,
    CallOpened,
    ReasoningText,
    calls_in,
    reasoning_in,
)
from verikern.engine.text.reply.marks import NOTHING
from verikern.engine.text.reply.parser import Parser

THINKERS = [name for name, family in FAMILIES.items() if family.thinking]
WORDS = ["ok", " ", "\n", "é", "😀", '"', "\\", "<", "</", "<tool", "</param", "}", "]", ",", "1"]
RICH = tool(
    "get.it-2",
    required=[],
    text={"type": "string"},
    count={"type": "integer"},
    ratio={"type": "number"},
    flag={"type": "boolean"},
    items={"type": "array", "items": {"type": "string"}},
    inner={"type": "object", "properties": {"text": {"type": "string"}}},
)
TOOLS = [WEATHER, CLOCK, RICH]
PARIS = "weather", {"city": "Paris"}


def words(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(0, 5)))


def random_reply(family, rng):
    def call():
        values = {
            "text": words(rng),
            "count": rng.randint(-9, 99),
            "ratio": rng.choice([0.5, -1e-7]),
            "flag": rng.random() < 0.5,
            "items": [words(rng) for _ in range(rng.randrange(3))],
            "inner": {"text": words(rng)},
        }
        return "get.it-2", dict(rng.sample(list(values.items()), rng.randint(0, 4)))

    calls = [call() for _ in range(rng.randint(0, 1 if family.between is None else 3))]
    speaks = not calls or (family.between is not None and rng.random() < 0.5)
    return {
        "answer": f"a{words(rng)}z" if speaks else "",
        "reasoning": f"r{words(rng)}g" if family.thinking else None,
        "calls": calls,
    }


def parsed(form, pieces):
    parser = Parser(form)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
    answer = "".join(one.text for one in events if isinstance(one, AnswerText))
    return answer.removesuffix(NOTHING), reasoning_in(events), calls_in(events)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_the_same_however_it_is_split(name):
    family, form = FAMILIES[name], encoder_of(name).chat(ASK, tools=TOOLS).form
    for seed in range(12):
        rng = random.Random(seed)
        parts = random_reply(family, rng)
        text = form.marks.coded(family.reply(**parts))
        answer, reasoning, calls = whole = parsed(form, [text])
        calls = [(call.name, json.loads(call.arguments)) for call in calls]
        assert {"answer": answer, "reasoning": reasoning, "calls": calls} == parts, seed
        in_two = [[cut] for cut in range(0, len(text), 1 + seed // 2 * 3)]
        at_random = [sorted(rng.choices(range(len(text)), k=count)) for count in (3, 9, 27)]
        for cuts in [*in_two, *at_random, range(len(text))]:
            pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
            assert parsed(form, pieces) == whole, (seed, cuts)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_lets_a_right_reply_through(name):
    for seed in range(12):
        parts = random_reply(FAMILIES[name], random.Random(seed))
        output = say(name, FAMILIES[name].reply(**parts), tools=TOOLS)
        assert output, (seed, parts)
        assert [output.text, output.reasoning, calls_of(output)] == list(parts.values()), seed
        assert output.finish_reason == ("tool_calls" if parts["calls"] else "stop")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_cut_off_call_ends_with_length_and_is_not_returned(name):
    family = FAMILIES[name]
    text = family.reply(reasoning=family.thinking and "Hm", calls=[PARIS])
    seen = []
    for length in range(1, len(ids_of(name, text))):
        output = say(name, text, tools=TOOLS, max_tokens=length)
        assert output.finish_reason == "length" and calls_of(output) in ([], [PARIS]), length
        assert "Par" not in output.text and "Hm".startswith((output.reasoning or "")[:2])
        seen.append(bool(output.tool_calls))
    assert seen == sorted(seen) and not seen[len(ids_of(name, text[: text.index("ris")]))]


def test_events_arrive_as_soon_as_they_are_known():
    seq, kinds = start("Qwen3.5", tools=TOOLS), []
    text = FAMILIES["Qwen3.5"].reply("So.\n\n", "Hm", [PARIS, ("clock", {})])
    for token in ids_of("Qwen3.5", text[: text.index("ris")]):
        seq.accept(token, None)
    assert "".join(e.text for e in seq.events if isinstance(e, CallArguments)) == '{"city": "Pa'
    for token in ids_of("Qwen3.5", text[text.index("ris") :]):
        seq.accept(token, None)
    kinds = [kind for kind, _ in itertools.groupby(map(type, seq.events))]
    assert kinds == [ReasoningText, AnswerText, *[CallOpened, CallArguments, CallClosed] * 2]
    first, second = (event for event in seq.events if isinstance(event, CallOpened))
    assert (first.index, second.index, seq.text.text) == (0, 1, "So.") and first.id != second.id
    assert seq.reasoning_tokens == len(ids_of("Qwen3.5", "Hm\n</think>"))


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_is_split_off_without_tools_and_nothing_is_masked(name):
    output = say(name, FAMILIES[name].reply("Seven \n", "Think."))
    assert (output.reasoning, output.text, output.finish_reason) == ("Think.", "Seven \n", "stop")
    assert start(name).matcher is None
    text = FAMILIES[name].thinking[0] + "Think."
    cut = say(name, text, max_tokens=len(ids_of(name, text)))
    assert (cut.reasoning, cut.text, cut.finish_reason) == ("Think.", "", "length")


@pytest.mark.parametrize("name", ["Hermes", "Hermes, without tokens"])
@pytest.mark.parametrize("text", [" \nplain", "<thin", "a <think>b</think> c", "<tool_call>{}", ""])
def test_an_answer_without_reasoning_or_tools_is_kept_as_it_is(name, text):
    output = say(name, text)
    assert (output.text, output.reasoning, output.tool_calls) == (text, None, [])


def test_tools_do_not_give_an_answer_a_leading_space():
    encoder = encoder_of("Mistral Nemo", byte_fallback)
    prompt = encoder.chat(ASK, tools=TOOLS)
    [seq] = Request(prompt, vk.SamplingParams(), encoder, 0, b"").completions
    seq.accept(encoder.tokenizer.require().backend.token_to_id("▁ok"), None)
    assert seq.output().text == "ok"


def test_only_the_token_is_a_tag_where_there_is_one():
    seq = start("Hermes", tools=TOOLS)
    for piece in "<think>", "a</", "think>b", "</think>", "<tool", "_call>":
        for token in ids_of("Hermes", piece):
            seq.accept(token, None)
    assert (seq.output().reasoning, seq.output().text) == ("a</think>b", "<tool_call>")


def test_stop_strings_end_only_the_answer():
    family, stop = FAMILIES["Hermes"], ["ar", "zz"]
    output = say("Hermes", family.reply("z", "bar", [PARIS]), tools=TOOLS, stop=stop)
    assert (output.reasoning, output.text, calls_of(output)) == ("bar", "z", [PARIS])
    output = say("Hermes", family.reply("a bar", "bar", [PARIS]), tools=TOOLS, stop=stop)
    assert (output.text, output.stop_reason, output.tool_calls) == ("a b", "ar", [])


def test_a_tags_token_stops_a_reply_anywhere():
    output = say("Hermes", FAMILIES["Hermes"].reply("b", "a"), stop=["</think>"])
    assert (output.reasoning, output.text, output.stop_reason) == ("a", "", "</think>")
    text = FAMILIES["Hermes"].reply(calls=[PARIS])
    assert say("Hermes", text, tools=TOOLS, stop=["<tool_call>"]).finish_reason == "length"
    assert say("Hermes", text, tools=TOOLS, stop=["</tool_call>"]).finish_reason == "tool_calls"


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.weather",
        "<|channel|>analysis to=functions.weather <|constrain|>json",
    ],
)
def test_gpt_oss_names_a_tool_in_several_ways_and_may_remark_first(header):
    remark = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    output = say("gpt-oss", f'{remark}{header}<|message|>{{"city":"Paris"}}', tools=TOOLS)
    assert (output.text, calls_of(output)) == ("Looking.", [PARIS])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Granite 3", '<tool_call>[{"name":"weather","arguments":{\n  "city": "Paris"\n}}]'),
        ("Llama 3", '<|python_tag|>{"name": "weather", "parameters": {"city": "Paris"}}'),
        ("Llama 3", '\n{"type": "function", "name": "weather", "parameters": {"city": "Paris"}}'),
        (
            "GLM",
            "</think><tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>",
        ),
        (
            "Qwen3.5",
            "</think><tool_call><function=weather><parameter=city>\nParis</parameter></function></tool_call>\n",
        ),
    ],
)
def test_other_spellings_of_a_call(name, text):
    assert calls_of(say(name, text, tools=TOOLS)) == [PARIS]


def test_llama_calls_only_at_the_start_of_a_reply():
    text = 'As JSON: {"name": "Ada"}'
    assert say("Llama 3", text, tools=TOOLS).text == text


def test_granites_tags_around_an_answer_are_dropped():
    template = "{{ messages[0].content }} in <think></think> and <response></response>:"
    text = "<think>Hm</think>\n<response>Seven</response>"
    output = say("Granite 3", text, variables={"chat_template": template})
    assert (output.reasoning, output.text) == ("Hm", "Seven")


@pytest.mark.parametrize(
    ("begun", "rest", "parts"),
    [("<think>a", " b</think>\nc", (" b", "c")), ("<think>a</think>b", " c", (None, " c"))],
)
def test_a_reply_carries_on_the_callers_own(begun, rest, parts):
    variables = {"add_generation_prompt": False, "continue_final_message": True}
    output = say(
        "Hermes", rest, [*ASK, {"role": "assistant", "content": begun}], variables=variables
    )
    assert (output.reasoning, output.text) == parts


@pytest.mark.parametrize(
    "before", ["", "<think>", "<think>a</think>b", '<tool_call>{"name": "clock", "arguments": {"']
)
@pytest.mark.parametrize("piece", ["a", " "])
def test_a_piece_costs_the_same_however_many_came_before(before, piece):
    parser = Parser(encoder_of("Hermes, without tokens").chat(ASK, tools=TOOLS).form)
    parser.feed(before)
    costs = [lines_run(lambda: parser.feed(piece)) for _ in range(100)]
    assert costs[-1] == costs[2]
