"""/v1/messages, through `anthropic` and as Claude Code uses it."""

import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter
from scripted_models import CLOCK, FAMILIES, WEATHER, script
from served import CHAT, HELLO, MESSAGES, MODEL, ODD_CITY, PARIS, for_messages

TOOLS = [for_messages(WEATHER)]
PLAIN = {"model": MODEL, "messages": HELLO, "max_tokens": 1024}
ASKED = PLAIN | {"tools": TOOLS, "thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


def calls_of(message):
    return [(block.name, block.input) for block in message.content if block.type == "tool_use"]


def both_ways(claude, **asked):
    with claude.messages.stream(**asked) as stream:
        return stream.get_final_message(), claude.messages.create(**asked)


def test_thinking_text_and_parallel_calls(claude, say):
    say("Let me see.", "Two cities.", [PARIS, ODD_CITY])
    counted = claude.messages.count_tokens(**{k: v for k, v in ASKED.items() if k != "max_tokens"})
    for message in both_ways(claude, **ASKED):
        thought, text, *_ = message.content
        assert (thought.thinking, text.text) == ("Two cities.", "Let me see.") and thought.signature
        assert (calls_of(message), message.stop_reason) == ([PARIS, ODD_CITY], "tool_use")
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner(claude, http, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        return f"18 C in {city}"

    call = FAMILIES["Hermes"].reply(calls=[PARIS])
    script(http.engine, lambda prompt: "Mild." if "18 C in Paris" in prompt else call)
    runner = claude.beta.messages.tool_runner(
        **PLAIN, tools=[weather], stream=stream, max_iterations=3
    )
    assert runner.until_done().content[0].text == "Mild."


def test_the_events_have_the_sdks_types_and_order(http, say):
    say("Let me see.", "Two cities.", [PARIS])
    Message.model_validate(http.answer(MESSAGES, **ASKED))
    events = [event for event in http.named_events(MESSAGES, **ASKED) if event["type"] != "ping"]
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    order = [key for key, _ in groupby((e["type"], e.get("index")) for e in events)]
    blocks = [(f"content_block_{n}", i) for i in range(3) for n in ("start", "delta", "stop")]
    assert order == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_its_content_goes_back_as_a_chats_would(claude, http, say):
    say("Let me see.", "Hm.", [PARIS, ODD_CITY])
    content = claude.messages.create(**ASKED).content
    message = http.answer(CHAT, messages=HELLO, tools=[WEATHER])["choices"][0]["message"]
    prompts = say("Mild.")
    results = [
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "B", "is_error": True},
        {
            "type": "tool_result",
            "tool_use_id": content[2].id,
            "content": [{"type": "text", "text": "A"}],
        },
        {"type": "text", "text": "Go on."},
    ]
    turns = [
        *HELLO,
        {"role": "assistant", "content": content},
        {"role": "user", "content": results},
    ]
    answer = claude.messages.create(**ASKED | {"messages": turns}, system="Be brief.")
    chat = [{"role": "system", "content": "Be brief."}, *HELLO, message]
    chat += [{"role": "tool", "content": text} for text in ("A", "Error: B")]
    http.answer(CHAT, messages=[*chat, {"role": "user", "content": "Go on."}], tools=[WEATHER])
    assert len(prompts) == 1 and (answer.content[0].text, answer.stop_reason) == (
        "Mild.",
        "end_turn",
    )


def test_what_claude_code_sends(http, say):
    cached = {"cache_control": {"type": "ephemeral"}}
    labels = {"type": "object", "propertyNames": {"type": "string"}}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"url": {"type": "string", "format": "uri"}, "labels": labels},
        "required": ["url"],
        "additionalProperties": False,
    }
    body = {
        "model": MODEL,
        "max_tokens": 32000,
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "hello", **cached}]},
            {"role": "system", "content": "A reminder."},
        ],
        "tools": [{"name": "Fetch", "description": "Gets a page.", "input_schema": schema}],
        "metadata": {"user_id": '{"session_id": "1"}'},
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    prompts = say(calls=[("Fetch", {"url": "file:///a"})])
    for number in "12":
        texts = f"x-anthropic-billing-header: cch={number};", "Code."
        system = [{"type": "text", "text": text, **cached} for text in texts]
        *_, last, _ = http.named_events(f"{MESSAGES}?beta=true", **body, system=system)
        assert last["delta"]["stop_reason"] == "tool_use"
    (prompt,) = prompts
    assert (
        "system\nCode." in prompt
        and "user\nhello\n\nA reminder." in prompt
        and last["usage"]["cache_read_input_tokens"]
    )


def test_without_thinking_the_answer_comes_first(claude, http):
    prompts = []
    script(http.engine, lambda prompt: prompts.append(prompt) or "Hi.")
    for message in both_ways(claude, **PLAIN):
        assert [block.text for block in message.content] == ["Hi."]
    assert "</think>" in prompts[-1]
    claude.messages.create(**PLAIN, thinking={"type": "enabled", "budget_tokens": 1024})
    assert "</think>" not in prompts[-1]


def test_a_last_message_of_the_assistants_is_continued(claude, say):
    prompts = say(" there.")
    turns = [*HELLO, {"role": "assistant", "content": "Hi"}]
    assert claude.messages.create(**PLAIN | {"messages": turns}).content[0].text == " there."
    assert [prompt.endswith("assistant\nHi") for prompt in prompts] == [True]


def test_each_way_to_stop(claude, say):
    say("One, two, three, and so on for a good while.")
    full = [{"role": "user", "content": "z" * 4060}]
    for change, expected in (
        ({"stop_sequences": [" two"]}, ("stop_sequence", " two")),
        ({"max_tokens": 3}, ("max_tokens", None)),
        ({"messages": full}, ("model_context_window_exceeded", None)),
    ):
        for message in both_ways(claude, **PLAIN | change):
            assert (message.stop_reason, message.stop_sequence) == expected
    say("")
    assert [block.text for block in claude.messages.create(**PLAIN).content] == [""]


def test_the_choice_of_tools_and_a_format(claude, say):
    class Verdict(BaseModel):
        guilty: bool

    asked = PLAIN | {"tools": [*TOOLS, for_messages(CLOCK)]}
    say(calls=[PARIS, PARIS])
    one = {"type": "any", "disable_parallel_tool_use": True}
    assert calls_of(claude.messages.create(**asked, tool_choice=one)) == [PARIS]
    say(calls=[("clock", {}), PARIS])
    named = {"type": "tool", "name": "clock"}
    assert calls_of(claude.messages.create(**asked, tool_choice=named)) == [("clock", {})]
    assert not calls_of(
        claude.messages.create(**asked | {"max_tokens": 50}, tool_choice={"type": "none"})
    )
    assert isinstance(claude.messages.parse(**PLAIN, output_format=Verdict).parsed_output, Verdict)


def test_a_call_that_is_cut_off_is_not_returned(claude, say):
    say(calls=[PARIS, ODD_CITY])
    length = claude.messages.create(**ASKED).usage.output_tokens - 12
    streamed, whole = both_ways(claude, **ASKED | {"max_tokens": length})
    assert streamed.stop_reason == whole.stop_reason == "max_tokens" and calls_of(whole) == [PARIS]


def test_a_number_is_passed_on_as_it_was_written(http):
    script(http.engine, '<tool_call>\n{"name": "f", "arguments": {"x": 1e999}}\n</tool_call>')
    schema = {"type": "object", "properties": {"x": {"type": "number"}}}
    response = http.post(MESSAGES, json=PLAIN | {"tools": [{"name": "f", "input_schema": schema}]})
    assert json.loads(response.text, parse_float=str)["content"][0]["input"] == {"x": "1e999"}


def test_what_does_not_fit_can_be_counted(claude):
    turns = [{"role": "user", "content": "z" * 9000}]
    assert claude.messages.count_tokens(model=MODEL, messages=turns).input_tokens > 9000
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(**PLAIN | {"messages": turns})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}]}
                ]
            },
            "'image'",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "web_search_20250305"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"stop": ["a"]}, "did you mean stop_sequences?"),
        ({"thinking": {"type": "deep"}}, "thinking.type"),
    ],
)
def test_refusals(http, change, words):
    response = http.post(MESSAGES, json=PLAIN | change)
    body = response.json()
    assert words in body["error"].pop("message") and response.status_code == 400
    assert body == {"type": "error", "error": {"type": "invalid_request_error"}}
