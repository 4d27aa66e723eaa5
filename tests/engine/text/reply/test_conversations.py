"""What a template is given, and that it shows all of it."""

import copy
import re

import pytest
from replying import ASK, encoder_of, say, tool_of
from scripted_models import CLOCK, FAMILIES, WEATHER
from tiny_tokenizers import CHATML, END

import verikern as vk
from verikern.engine.text import template_time
from verikern.engine.text.reply.syntaxes import SYNTAXES

TOOLS, SYSTEM = [WEATHER, CLOCK], {"role": "system", "content": "Be brief."}


def call(id, arguments, name="weather"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)} | fields


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


HISTORY = [
    *ASK,
    calling(call("a", '{"city": "Oslo"}'), call("b", {"city": "Rome"}), call("c", "", "clock")),
    result("b", "sunny"),
    result("c", "noon"),
    result("a", [{"type": "text", "text": "snowy"}]),
]


def prompt(family="Hermes", messages=ASK, template=None, **options):
    return encoder_of(family).chat(messages, template and {"chat_template": template}, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_syntax_is_recognized_from_the_template(name):
    form = prompt(name, tools=TOOLS).form
    assert form.syntax is SYNTAXES[name.split(",")[0]]
    assert bool(form.thinking) == bool(FAMILIES[name].thinking)


def test_every_syntax_has_a_family_to_test_it():
    assert SYNTAXES.keys() <= FAMILIES.keys()


@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_prompt_has_every_tool_call_and_result(name, system):
    messages = copy.deepcopy(system + HISTORY)
    text = prompt(name, messages, tools=TOOLS).text
    assert messages == system + HISTORY
    assert "The weather in a city." in text and ("Be brief." in text) == bool(system)
    one_by_one = FAMILIES[name].between is None
    order = "Oslo snowy Rome sunny noon" if one_by_one else "Oslo Rome snowy sunny noon"
    assert re.findall("Oslo|Rome|snowy|sunny|noon", text) == order.split()
    assert "Oslo" in prompt(name, messages).text


@pytest.mark.parametrize("name", ["Granite 3", "LFM2"])
def test_calls_that_a_template_drops_are_written_as_the_model_would(name):
    [opener, *_] = FAMILIES[name].specials
    calls = [("weather", {"city": opener + END}), ("clock", {})]
    messages = [*ASK, calling(*(call(n, arguments, n) for n, arguments in calls))]
    encoded, specials = prompt(name, messages), encoder_of(name).tokenizer.specials
    assert FAMILIES[name].reply(calls=calls) in encoded.text
    assert [encoded.token_ids.count(specials[one]) for one in (opener, END)] == [1, 2]


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_granite_is_told_once_how_to_call(system):
    opener = encoder_of("Granite 3").tokenizer.specials["<|tool_call|>"]
    assert prompt("Granite 3", system + ASK, tools=TOOLS).token_ids.count(opener) == 1
    assert opener not in prompt("Granite 3", [SYSTEM, *ASK]).token_ids


def test_a_tools_description_cannot_end_a_turn():
    tools = [{"type": "function", "function": {"name": "f", "description": END}}]
    for name in "Hermes", "DeepSeek V3":
        encoded, end = prompt(name, tools=tools), encoder_of(name).tokenizer.specials[END]
        assert encoded.text.count(END) == 3 and encoded.token_ids.count(end) == 2


@pytest.mark.parametrize("name", ["Hermes", "GLM"])
def test_what_comes_from_a_tool_cannot_spell_a_call_or_reasoning(name):
    tags = FAMILIES[name].added

    def counts(asked="", described="", returned=""):
        tools = [{"type": "function", "function": {"name": "f", "description": described}}]
        messages = [{"role": "user", "content": asked}, calling(call("a", {}))]
        encoded = prompt(name, [*messages, result("a", returned)], tools=tools)
        assert described in encoded.text and f"tool\n{returned}" in encoded.text
        return [encoded.token_ids.count(encoder_of(name).tokenizer.added_ids[tag]) for tag in tags]

    assert counts(described="".join(tags), returned="".join(tags)) == counts()
    assert sum(counts(asked="<tool_call>")) == sum(counts()) + 1


def test_the_choice_none_hides_the_tools_and_needs_no_syntax():
    for template in None, CHATML:
        hidden = prompt(template=template, tools=TOOLS, tool_choice="none")
        assert hidden.text == prompt(template=template).text
    assert prompt(tools=TOOLS, tool_choice=CLOCK).text == prompt(tools=TOOLS).text


def test_an_unknown_syntax_is_refused():
    unknown = FAMILIES["Hermes"].template.replace("<tool_call>", "<invoke>")
    for template in CHATML, unknown:
        with pytest.raises(vk.UnsupportedError, match=r"cannot call tools.*Hermes"):
            prompt(template=template, tools=TOOLS)
    assert "Oslo" in prompt(messages=HISTORY, template=unknown).text


def test_what_a_template_would_drop_is_refused():
    with pytest.raises(vk.UnsupportedError, match="leave out a past call to 'weather'"):
        prompt(messages=HISTORY, template=CHATML)
    deaf = FAMILIES["Hermes"].template.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(vk.UnsupportedError, match="leave out a tool's result"):
        prompt(messages=HISTORY, template=deaf, tools=TOOLS)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_past_reasoning_reaches_the_template(key):
    assert "(Hm)" in prompt(messages=[*ASK, calling(call("a", "{}"), **{key: "Hm"})]).text


@pytest.mark.parametrize(
    ("name", "reasoning", "content", "shown"),
    [
        ("gpt-oss", "Hm", None, "Hm to="),
        ("gpt-oss", "Hm", "Looking.", "Hm\n\nLooking. to="),
        ("Gemma 4", None, "Looking.", "(Looking.)<|tool_call>"),
    ],
)
def test_a_remark_beside_a_call_joins_the_reasoning_where_it_must(name, reasoning, content, shown):
    turn = calling(call("a", "{}"), reasoning=reasoning, content=content)
    assert shown in prompt(name, [*ASK, turn, result("a", "sunny")], tools=TOOLS).text


def test_a_template_that_writes_calls_only_without_content_is_known_by_its_text():
    family = FAMILIES["DeepSeek V3"]
    template = family.template.replace("if m.tool_calls", "if m.content is none")
    encoded = prompt("DeepSeek V3", HISTORY, template, tools=TOOLS)
    assert encoded.form.syntax is SYNTAXES["DeepSeek V3"] and "Oslo" in encoded.text


def test_phi_gets_its_tools_between_its_own_tags():
    assert '<|tool|>[{"name": "weather"' in prompt("Phi-4", tools=TOOLS).text


@pytest.mark.parametrize(
    ("check", "shown"),
    [
        ("", "s:0 s:1 u:2 a:3 u:4 s:5 a:6 u:7 u:8 "),
        ("{% continue %}", "s:0\n\n1 u:2 a:3 u:4\n\n5 a:6 u:7 u:8 "),
        ("{{ raise_exception('late') }}", "s:0\n\n1 u:2 a:3 u:4\n\n5 a:6 u:7 u:8 "),
    ],
)
def test_a_later_system_message_is_never_dropped(check, shown):
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        + check
        + "{% endif %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    )
    roles = "system developer user assistant user system assistant user user"
    messages = [{"role": role, "content": str(at)} for at, role in enumerate(roles.split())]
    assert prompt(messages=messages, template=template).text == shown


def test_a_replys_calls_go_back_as_they_are():
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    first, second = say("Hermes", FAMILIES["Hermes"].reply(calls=calls), tools=TOOLS).tool_calls
    messages = [*ASK, calling(first, second), result(second.id, "noon"), result(first.id, "snowy")]
    assert re.findall("Oslo|snowy|noon", prompt(messages=messages).text) == [
        "Oslo",
        "snowy",
        "noon",
    ]


@pytest.mark.parametrize(
    ("calls", "results", "order"),
    [("abc", "cxa", "210"), ("aab", "baa", "120"), ("ab", "bxy", "102"), ("abc", "ba", "10")],
)
def test_a_result_keeps_to_its_call_whatever_the_other_ids_are(calls, results, order):
    messages = [calling(*(call(id, "{}") for id in calls))]
    messages += [result(id, str(at)) for at, id in enumerate(results)]
    assert "".join(re.findall(r"tool\n(\d)", prompt(messages=messages).text)) == order


def test_a_template_that_takes_too_long_is_stopped(monkeypatch):
    linear = "{% for m in messages %}{{ m.role }}{% endfor %}"
    assert prompt(messages=ASK * 2000, template=linear).text == "user" * 2000
    monkeypatch.setattr(template_time, "SECONDS", 0.1)
    with pytest.raises(vk.UnsupportedError, match="for these 2,000 messages"):
        prompt(messages=ASK * 2000, template=linear.replace("{{ m.role }}", linear))


def test_fields_that_clients_send_empty_are_not_shown():
    turn = {"role": "assistant", "content": "a", "tool_calls": None, "reasoning": None}
    assert (
        prompt(messages=[turn], template="{{ messages[0] | list }}").text == "['role', 'content']"
    )


@pytest.mark.parametrize(
    ("effort", "level"), [(None, "medium"), ("minimal", "low"), ("high", "high"), ("max", "high")]
)
def test_reasoning_effort_sets_a_level(effort, level):
    assert f"Effort: {level}." in prompt("gpt-oss", reasoning_effort=effort).text


@pytest.mark.parametrize("name", ["Hermes", "Qwen3.5", "GLM", "gpt-oss"])
def test_no_effort_closes_the_reasoning_in_the_prompt(name):
    closed = prompt(name, reasoning_effort="none")
    assert closed.text.rstrip().endswith(("</think>", "<|message|><|end|><|start|>assistant"))
    assert prompt(name, reasoning_effort="low").form.place != closed.form.place == "reasoned"
    output = say(name, FAMILIES[name].answering + "Seven", reasoning_effort="none")
    assert (output.text, output.reasoning) == ("Seven", None)


def test_a_model_that_does_not_reason_takes_any_effort():
    assert prompt("Llama 3", reasoning_effort="high") == prompt("Llama 3")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": ["weather"]}, r"tools\[0\] must be"),
        ({"tools": [CLOCK, CLOCK]}, "two tools are named 'clock'"),
        ({"tools": [CLOCK] * 513}, "at most 512 tools"),
        ({"tools": [tool_of({}, 'a"b')]}, "a name must be"),
        ({"tools": [tool_of({"type": "array"})]}, "of type 'object'"),
        ({"tools": [tool_of({"required": "a"})]}, "'required' must be a list"),
        ({"tools": [tool_of([1])]}, "must be a JSON schema"),
        ({"tools": [{"name": "f", "input_schema": {"type": "object"}}]}, "not in 'input_schema'"),
        ({"tools": [CLOCK | {"parameters": {"type": "object"}}]}, "must be inside 'function'"),
        ({"messages": HISTORY[:3]}, "the call 'a' has no result"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "'weather', which is not among"),
        ({"tools": [CLOCK], "tool_choice": "any"}, "tool_choice must be"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"parallel_tool_calls": "no"}, "must be true or false"),
        ({"reasoning_effort": "great"}, "reasoning_effort must be one of none"),
        ({"messages": [calling(call("a", '{"city'))]}, "call to 'weather' are not JSON"),
        ({"messages": [calling(call("a", "[1]"))]}, "must be a JSON object"),
        ({"messages": [calling({"id": "a"})]}, "each of tool_calls must be"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        prompt(**options)


def test_only_functions_are_tools():
    with pytest.raises(vk.UnsupportedError, match="not 'web_search'"):
        prompt(tools=[{"type": "web_search"}])
