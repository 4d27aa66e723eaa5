"""/v1/responses, through `openai` and as Codex uses it."""

import json
from itertools import groupby

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter
from scripted_models import CLOCK, WEATHER
from served import CHAT, HELLO, MODEL, ODD_CITY, PARIS, RESPONSES, error_of, for_responses

TOOLS = [for_responses(WEATHER), for_responses(CLOCK)]
ASKED = {"model": MODEL, "input": "hello", "tools": TOOLS}


def calls_of(response):
    calls = (item for item in response.output if item.type == "function_call")
    return [(call.name, json.loads(call.arguments)) for call in calls]


def test_reasoning_text_and_parallel_calls(gpt, say):
    say("Let me see.", "Two cities.", [PARIS, ODD_CITY])
    with gpt.responses.stream(**ASKED) as stream:
        streamed = stream.get_final_response()
    for response in (gpt.responses.create(**ASKED), streamed):
        assert (response.status, response.output_text) == ("completed", "Let me see.")
        assert response.output[0].content[0].text == "Two cities."
        assert calls_of(response) == [PARIS, ODD_CITY]
        assert len({item.id for item in response.output}) == 4


def test_the_events_have_the_sdks_types_and_order(http, say):
    say("Let me see.", "Two cities.", [PARIS])
    Response.model_validate(http.answer(RESPONSES, **ASKED))
    events = http.named_events(RESPONSES, **ASKED)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    text = (
        "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
    )
    call = "output_item.added {0}.delta {0}.done output_item.done".format("function_call_arguments")
    order = f"{text.format('reasoning_text')} {text.format('output_text')} {call}".split()
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in events)]
    assert kinds == ["created", "in_progress", *order, "completed"]
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [e for e in events if "delta" in e and e["output_index"] == index]
        assert {event["item_id"] for event in own} == {item["id"]}
        whole = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event["delta"] for event in own) == whole


def test_its_output_goes_back_as_a_chats_would(gpt, http, say):
    say("Let me see.", "Hm.", [PARIS, ODD_CITY])
    output = gpt.responses.create(**ASKED).output
    message = http.answer(CHAT, messages=HELLO, tools=[WEATHER, CLOCK])["choices"][0]["message"]
    prompts = say("Mild.")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(output[2:], "AB", strict=True)
    ]
    given = [*HELLO, *output, *reversed(results)]
    response = gpt.responses.create(**ASKED | {"input": given}, instructions="Be brief.")
    chat = [{"role": "system", "content": "Be brief."}, *HELLO, message]
    chat += [{"role": "tool", "content": text} for text in "AB"]
    usage = http.answer(CHAT, messages=chat, tools=[WEATHER, CLOCK])["usage"]
    assert len(prompts) == 1 and response.output_text == "Mild."
    assert response.usage.total_tokens == usage["total_tokens"]


def test_what_codex_sends(http, say):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    group = {"type": "namespace", "name": "mcp__sky__", "description": "Skies.", "tools": TOOLS[:1]}
    body = {
        "model": MODEL,
        "instructions": "Code.",
        "input": [message("developer", "Ask."), message("user", "cwd"), message("user", "hello")],
        "tools": [TOOLS[0] | {"strict": False}, group, {"type": "web_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    prompts = say(calls=[("mcp__sky__weather", PARIS[1])])
    response = http.named_events(RESPONSES, **body)[-1]["response"]
    (call,), (prompt,) = response["output"], prompts
    assert (call["namespace"], call["name"]) == ("mcp__sky__", "weather")
    assert response["tools"] == body["tools"][:2] and "web_search" not in prompt
    assert all(text in prompt for text in ("Skies.", "Code.\n\nAsk.", "cwd\n\nhello"))
    prompts = say("Mild.")
    thought = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"}
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "18 C"}
    http.named_events(RESPONSES, **body | {"input": [*body["input"], thought, call, result]})
    assert ['<tool_call>\n{"name": "mcp__sky__weather"' in prompt for prompt in prompts] == [True]


def test_a_named_choice_and_a_format(gpt, say):
    class Verdict(BaseModel):
        guilty: bool

    say("Neither.")
    named, at_once = {"type": "function", "name": "clock"}, {"reasoning": {"effort": "none"}}
    for choice in (named, {"type": "allowed_tools", "mode": "required", "tools": [named]}):
        chosen = gpt.responses.create(**ASKED, **at_once, tool_choice=choice, max_output_tokens=200)
        assert {name for name, _ in calls_of(chosen)} == {"clock"}
    reply = gpt.responses.parse(model=MODEL, input="hello", text_format=Verdict, **at_once)
    assert isinstance(reply.output_parsed, Verdict)


def test_a_call_that_is_cut_off_is_never_done(gpt, http, say):
    say(calls=[PARIS, ODD_CITY])
    asked = ASKED | {"max_output_tokens": gpt.responses.create(**ASKED).usage.output_tokens - 12}
    *events, last = http.named_events(RESPONSES, **asked)
    assert last["type"] == "response.incomplete"
    assert sum(event["type"] == "response.output_item.done" for event in events) == 1
    for response in (gpt.responses.create(**asked), Response.model_validate(last["response"])):
        assert response.incomplete_details.reason == "max_output_tokens"
        assert calls_of(response) == [PARIS]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"input": None}, "input is required"),
        ({"previous_response_id": "resp_1"}, "send the whole conversation"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "send the whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"role": "tool", "content": "a"}]}, "role"),
        ({"tools": [{"type": "file_search"}]}, "file_search"),
        ({"tools": [{"type": "function", "name": "f", "inputSchema": CLOCK}]}, "'inputSchema'"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
        ({"truncation": "auto"}, "truncation"),
        ({"background": True}, "background"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"max_tokens": 5}, "did you mean max_output_tokens?"),
        ({"response_format": {"type": "json_object"}}, "did you mean text.format?"),
        ({"n": 2}, "n is not supported"),
        ({"metadata": {"a": float("nan")}, "stream": True}, "JSON"),
    ],
)
def test_refusals(http, change, words):
    response = http.post(RESPONSES, content=json.dumps(ASKED | change))
    assert words in error_of(response, 400)["message"]
