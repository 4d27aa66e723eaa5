"""In each protocol, a real client streams a call, sends its result and streams the answer."""

import json

import anthropic
import openai
import pytest
from scripted_models import CLOCK, FAMILIES, WEATHER, script
from served import CHAT, MODEL, PARIS, for_messages, for_responses, serve

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
RESULT = '{"city": "Paris", "temperature": "23 C", "sky": "clear"}'
GREEDY = {"model": MODEL, "extra_body": {"temperature": 0}}


def by_chat(url):
    def turn(messages):
        asked = {"messages": messages, "tools": [WEATHER], "max_tokens": 100}
        with client.chat.completions.stream(**GREEDY, **asked) as stream:
            return stream.get_final_completion().choices[0]

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        first = turn(QUESTION)
        (call,) = first.message.tool_calls
        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        last = turn([*QUESTION, first.message, result])
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")
    return call.function.name, json.loads(call.function.arguments), last.message.content


def by_responses(url):
    def turn(items):
        asked = {"input": items, "tools": [for_responses(WEATHER)], "max_output_tokens": 100}
        with client.responses.stream(**GREEDY, **asked) as stream:
            return stream.get_final_response()

    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        (call,) = turn(QUESTION).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
        last = turn([*QUESTION, call, result])
    return call.name, json.loads(call.arguments), last.output_text


def by_messages(url):
    def turn(messages):
        asked = {"messages": messages, "tools": [for_messages(WEATHER)], "max_tokens": 100}
        with client.messages.stream(**GREEDY, **asked) as stream:
            return stream.get_final_message()

    with anthropic.Anthropic(base_url=url, api_key="unused") as client:
        first = turn(QUESTION)
        (call,) = first.content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        answer = {"role": "assistant", "content": first.content}
        last = turn([*QUESTION, answer, {"role": "user", "content": [result]}])
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    return call.name, call.input, last.content[0].text


each_protocol = pytest.mark.parametrize("round_trip", [by_chat, by_responses, by_messages])


@each_protocol
def test_with_a_scripted_model(http, round_trip):
    call = FAMILIES["Hermes"].reply(calls=[PARIS])
    script(http.engine, lambda prompt: "It is 23 C." if RESULT in prompt else call)
    assert round_trip(http.server.url) == (*PARIS, "It is 23 C.")


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, quantization="int8", max_model_len=1024) as client:
        yield client


@pytest.mark.slow
@each_protocol
def test_with_granite(granite, round_trip):
    name, arguments, answer = round_trip(granite.server.url)
    assert (name, arguments["city"]) == ("weather", "Paris") and "23" in answer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({}, ["weather", "weather"]),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": CLOCK}, ["clock"]),
        ({"tool_choice": "none", "max_tokens": 12}, []),
    ],
)
def test_granite_keeps_to_the_choice(granite, fields, names):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the weather in Paris and in Rome?"},
    ]
    asked = {"messages": messages, "tools": [WEATHER, CLOCK], "temperature": 0, "max_tokens": 100}
    message = granite.answer(CHAT, **asked | fields)["choices"][0]["message"]
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] == names
    assert "tool_call" not in (message["content"] or "")
