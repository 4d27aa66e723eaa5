"""Tools, formats and reasoning in chat completions, through `openai` and LangChain."""

import json
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from scripted_models import CLOCK, WEATHER
from served import CHAT, HELLO, MODEL, ODD_CITY, PARIS

ASKED = {"model": MODEL, "messages": HELLO, "tools": [WEATHER, CLOCK]}


class Verdict(BaseModel):
    """What was decided."""

    guilty: bool
    plea: Literal["yes", "no"]


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]


def both_ways(gpt, **asked):
    with gpt.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        list(stream)
        return gpt.chat.completions.create(**asked), stream.current_completion_snapshot


def test_reasoning_text_and_parallel_calls(gpt, say, http):
    say("Let me see.", "Two cities.", [PARIS, ODD_CITY])
    for reply in both_ways(gpt, **ASKED, n=2):
        for choice in reply.choices:
            message = choice.message
            assert message.reasoning == message.reasoning_content == "Two cities."
            assert (message.content, calls_of(message)) == ("Let me see.", [PARIS, ODD_CITY])
            assert choice.finish_reason == "tool_calls"
        assert len({c.id for choice in reply.choices for c in choice.message.tool_calls}) == 4
        usage = reply.usage
        assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens / 2
    assert not [s for s in http.samples() if s.labels.get("finished_reason") == "tool_calls"]


def test_an_answer_goes_back_as_the_client_has_it(gpt, say):
    say(reasoning="Hm.", calls=[PARIS])
    whole, streamed = (reply.choices[0].message for reply in both_ways(gpt, **ASKED))
    assert whole.content is None
    prompts = say("Mild.")
    for message in (whole, whole.model_dump(), streamed):
        result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "18 C"}
        reply = gpt.chat.completions.create(**ASKED | {"messages": [*HELLO, message, result]})
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            "Mild.",
            "stop",
        )
    (prompt,) = prompts
    assert all(text in prompt for text in ("(Hm.)", '{"city": "Paris"}', "tool\n18 C"))


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": "none"}, []),
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": {"type": "function", "function": {"name": "clock"}}}, ["clock"]),
    ],
)
def test_the_choice_of_tools_is_held(gpt, say, fields, names):
    say(calls=[PARIS, PARIS])
    (choice,) = gpt.chat.completions.create(**ASKED, **fields, max_tokens=200, seed=0).choices
    assert [name for name, _ in calls_of(choice.message)] == names


def test_a_call_that_is_cut_off_ends_with_length_and_is_not_returned(gpt, say, http):
    say(calls=[PARIS, ODD_CITY])
    length = gpt.chat.completions.create(**ASKED).usage.completion_tokens - 12
    (choice,) = gpt.chat.completions.create(**ASKED, max_tokens=length).choices
    assert (choice.finish_reason, calls_of(choice.message)) == ("length", [PARIS])
    assert (
        http.events(CHAT, **ASKED, max_tokens=length)[-1]["choices"][0]["finish_reason"] == "length"
    )


def test_reasoning_effort_reaches_the_template(gpt, say):
    for effort, closed in (("none", True), ("high", False)):
        prompts = say("Hi.")
        gpt.chat.completions.create(model=MODEL, messages=HELLO, reasoning_effort=effort)
        assert ["</think>" in prompt for prompt in prompts] == [closed]


def test_a_format_overrules_the_model_after_its_reasoning(gpt, say):
    say("No JSON from me.", "Hm.")
    reply = gpt.chat.completions.parse(model=MODEL, messages=HELLO, response_format=Verdict)
    message = reply.choices[0].message
    assert isinstance(message.parsed, Verdict) and message.reasoning == "Hm."


def test_the_other_formats_on_both_routes(http, say):
    say('{"a": 1} and more')
    for fields, texts in (
        ({"response_format": {"type": "json_object"}}, ['{"a": 1}']),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, ["yes", "no"]),
    ):
        assert http.answer(prompt="a", **fields)["choices"][0]["text"] in texts
    chosen = http.answer(CHAT, messages=HELLO, reasoning_effort="none", **fields)
    assert chosen["choices"][0]["message"]["content"] in texts


def test_too_long_a_prompt_has_the_code_that_agents_look_for(gpt):
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "z" * 5000}])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(http, say, responses):
    @tool
    def weather(city: str, days: int = 1) -> str:
        """The weather in a city."""
        return f"18 C in {city}"

    url = f"{http.server.url}/v1"
    model = ChatOpenAI(model=MODEL, base_url=url, api_key="unused", use_responses_api=responses)
    agent, messages = model.bind_tools([weather]), [HumanMessage("hello")]
    say(reasoning="Hm.", calls=[PARIS, ODD_CITY])
    first, *rest = agent.stream(messages)
    for answer in (agent.invoke(messages), sum(rest, first)):
        assert [(call["name"], call["args"]) for call in answer.tool_calls] == [PARIS, ODD_CITY]
        prompts = say("Mild.")
        results = map(weather.invoke, answer.tool_calls)
        assert agent.invoke([*messages, answer, *results]).text == "Mild."
        assert ["18 C in Paris" in prompt for prompt in prompts] == [True]
    say('{"guilty": true, "plea": "no"}')
    assert model.with_structured_output(Verdict).invoke("hello") == Verdict(guilty=True, plea="no")
    say(calls=[("Verdict", {"guilty": False, "plea": "no"})])
    by_call = model.with_structured_output(Verdict, method="function_calling")
    assert by_call.invoke("hello") == Verdict(guilty=False, plea="no")
