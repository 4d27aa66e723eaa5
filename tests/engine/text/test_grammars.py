"""What each kind of constraint allows, token by token, and which are refused."""

import pytest
from tiny_models import byte_level_tokenizer

import verikern as vk
from verikern.engine.checkpoint.source import Source
from verikern.engine.text import grammar, grammar_trial, matcher
from verikern.engine.text.matcher import Grammars, Matcher
from verikern.engine.text.tokenizer import Tokenizer
from verikern.engine.text.tokenizer_files import read_tokenizer

SIZE, END = 304, 2


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    saved = byte_level_tokenizer()
    saved.add_tokens(["<think>"])
    saved.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return Tokenizer(source := Source(folder), read_tokenizer(source))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, SIZE, [END])


def allowed(state):
    bits = int.from_bytes(state.mask(), "little")
    return {token for token in range(SIZE) if bits >> token & 1}


@pytest.fixture(scope="module")
def accepts(tokenizer, grammars):
    """Whether the masks let the text through, a byte at a time, and then let it end."""
    ids = {tokenizer.token_bytes(token): token for token in range(SIZE)}

    def run(constraint, text):
        if not isinstance(constraint, matcher.Grammar):
            constraint = grammars.of(vk.StructuredOutputsParams(**constraint))
        state = Matcher(constraint, [END])
        for byte in text.encode():
            if (token := ids[bytes([byte])]) not in allowed(state):
                return False
            state.advance(token)
        return END in allowed(state)

    return run


SUMS = """
    # A comment, then a rule over several lines.
    root ::= term ("+" term)*
    term ::= [0-9]+
           | "(" root ")"
"""
OBJECT = {"json_object": True}


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (OBJECT, ["{}", '{"a": [1, null]}', '{\n\t"a":"é"\n}'], ["[]", "{", " {}", "{} "]),
        (OBJECT, ["{\n" + " " * 40 + "}"], ["{\n" + " " * 41 + "}", "{  }", "{\n\n}", '{"a":\t1}']),
        ({"json": '\ufeff{"type": "integer", "maximum": 12}'}, ["12", "-3"], ["13", "1.5", ""]),
        ({"json": {}}, ["1", '"a"', "[{}]"], ["a"]),
        ({"regex": r"^a/\d+$"}, ["a/12"], ["a/", "a/٣", "a/1 "]),
        ({"regex": ""}, [""], ["a"]),
        ({"choice": ["a", "ab", "", "\0\x7f\\/😀"]}, ["a", "ab", "", "\0\x7f\\/😀"], ["b", "aa"]),
        ({"choice": [f"v{i}" for i in range(5000)]}, ["v4999"], ["v5000"]),
        ({"grammar": SUMS}, ["1+(20+3)"], ["1+", "(1"]),
        ({"grammar": "\ufeff" + SUMS.replace("\n", "\r\n")}, ["(1)+2"], ["+"]),
        ({"grammar": 'root ::= word "a"\nword ::= [a-z]*'}, ["a", "banana"], ["ab"]),
        ({"grammar": r'root ::= "\u00e9\x41\"#" . | ( | "x"){2}'}, ['éA"#\n', "", "xx"], ["xxx"]),
        (
            {"grammar": r"root ::= [^a-c\]] [&&/[+-]{1, 2}"},
            ["d&", "é[-", "\n/"],
            ["b&", "]+", "d,"],
        ),
        ({"grammar": '?start: N ("::=" N)?  // stop=\n%import common.INT -> N'}, ["1::=2"], ["a"]),
        ({"grammar": 'start: "%json" %json {"type": "array"}'}, ["%json[ ]"], ["%json[  ]"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_constraint_allows_its_texts_and_no_others(accepts, constraint, good, bad):
    assert [text for text in good + bad if accepts(constraint, text)] == good


def test_each_constraint_can_be_part_of_a_larger_grammar(accepts, grammars):
    kinds = {"json": {"const": 1}}, {"regex": ""}, {"choice": ["x", "y"]}, {"grammar": SUMS}
    parts = [grammar.expression(vk.StructuredOutputsParams(**kind)) for kind in kinds]
    whole = grammars.compile("start: " + ' ";" '.join(parts) + ' "."', "whole")
    assert accepts(whole, "1;;y;(2).")
    assert not accepts(whole, "1;;y;(2)")


def test_no_text_matches_a_special_token_a_tag_or_an_id_without_text(tokenizer, grammars):
    anything = Matcher(grammars.of(vk.StructuredOutputsParams(regex="(?s).+")), [END])
    [tag] = tokenizer.encode("<think>", add_special_tokens=False)
    assert max(allowed(anything)) < tag < SIZE - 1
    assert not allowed(anything) & tokenizer.special_ids
    named = Matcher(grammars.compile(f"start: <think> | <[{END}]>", "named"), [])
    assert allowed(named) == {tag, END}


def chain(length):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


UNSUPPORTED = vk.UnsupportedError


@pytest.mark.parametrize(
    ("constraint", "error", "words"),
    [
        ({}, ValueError, "exactly one of json, .* not none"),
        ({"json_object": False}, ValueError, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, ValueError, "not regex and choice"),
        ({"json": "{"}, ValueError, "json must be a JSON schema"),
        ({"json": {"const": float("nan")}}, ValueError, "json must be a JSON schema"),
        ({"json": dict}, ValueError, "json must be a JSON schema"),
        ({"json": "[" * 10**5}, ValueError, "json must be a JSON schema"),
        ({"json": {"const": "\ud800"}}, ValueError, "json is not valid Unicode"),
        ({"json": {"type": "strin"}}, ValueError, "json: Invalid type: strin$"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, ValueError, "minimum"),
        ({"json": {"items": {"uniqueItems": True}}}, UNSUPPORTED, "uniqueItems"),
        ({"json": {"not": {"const": 1}}}, UNSUPPORTED, '"not"'),
        ({"json": {"oneOf": [{"type": "string"}, {"minLength": 1}]}}, UNSUPPORTED, "oneOf"),
        ({"json": {"type": "string", "format": "isbn"}}, UNSUPPORTED, "format: isbn"),
        ({"json": {"$ref": "other.json"}}, UNSUPPORTED, "other.json"),
        ({"json": {"x-guidance": {"lenient": True}}}, UNSUPPORTED, "x-guidance"),
        ({"json": chain(10_000)}, UNSUPPORTED, "json is too complex"),
        ({"json_object": 1}, ValueError, "json_object must be True or False"),
        ({"regex": "("}, ValueError, "regex: invalid regex"),
        ({"regex": "(?=a)a"}, UNSUPPORTED, "look-around"),
        ({"regex": "a" * (2**20 + 1)}, ValueError, "regex must have at most 1,048,576"),
        ({"choice": "ab"}, ValueError, "choice must be a list"),
        ({"choice": []}, ValueError, "choice must be a list"),
        ({"grammar": ""}, ValueError, "grammar: .*start"),
        ({"grammar": 'start: a\na: "x" b'}, ValueError, 'grammar: .*"b".*`a: "x" b`'),
        ({"grammar": "start: a\na[temperature=0.1]: /x/"}, UNSUPPORTED, "temperature"),
        ({"grammar": 'start: a\na[stop="y"]: /x*/'}, UNSUPPORTED, "stop"),
        ({"grammar": 'start: %json {"x-guidance": {}}'}, UNSUPPORTED, "x-guidance"),
        ({"grammar": 'root ::= "a"{1,' + " " * 10**6}, ValueError, "cannot read '{1,"),
        ({"grammar": "start: limit"}, ValueError, '"limit"'),
        ({"grammar": "root ::= other"}, ValueError, "GBNF: there is no rule 'other'"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, ValueError, "'root' is defined twice"),
        ({"grammar": 'root ::= "a"\n  "b'}, ValueError, "line 2"),
        ({"grammar": r"root ::= [\d]"}, ValueError, r"no escape \\d"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_by_name(grammars, constraint, error, words):
    with pytest.raises(error, match=f"^structured_outputs(?s:.*){words}"):
        grammars.of(vk.StructuredOutputsParams(**constraint))


def test_large_schemas_are_followed(accepts):
    optional = {"properties": {f"p{i}": {"type": "integer"} for i in range(1000)}}
    assert accepts({"json": optional}, '{"p3":1,"p999":2}')
    assert not accepts({"json": optional}, '{"p3":1,"p999":"a"}')
    assert accepts({"json": chain(100)}, "[[[1]]]")


@pytest.mark.slow
def test_compiling_is_cut_off(grammars, monkeypatch):
    monkeypatch.setattr(grammar_trial, "SECONDS", 1)
    lark = "start: " + "|".join(f'"v{i}"' for i in range(100_000))
    with pytest.raises(UNSUPPORTED, match="more than 1 seconds"):
        grammars.of(vk.StructuredOutputsParams(grammar=lark))


@pytest.mark.parametrize("options", ["", '%llguidance {"no_forcing": false}\n'])
def test_a_long_fixed_text_is_not_looked_through(grammars, options):
    constraint = vk.StructuredOutputsParams(grammar=options + "start: /q{100000000}/")
    assert len(allowed(Matcher(grammars.of(constraint), [END]))) == 1


def test_a_slow_mask_allows_nothing_and_says_why(grammars, monkeypatch):
    state = Matcher(grammars.of(vk.StructuredOutputsParams(regex="a+")), [END])
    monkeypatch.setattr(matcher, "MASK_SECONDS", -1)
    assert (allowed(state), state.finished) == (set(), False)
    assert "seconds for one token" in state.error


def test_only_one_scope_shares_a_compiled_grammar(grammars):
    constraint = vk.StructuredOutputsParams(regex="a")
    assert grammars.of(constraint, b"1") is grammars.of(constraint, b"1")
    assert grammars.of(constraint, b"1") is not grammars.of(constraint, b"2")
