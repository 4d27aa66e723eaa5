"""Between text and tokens, on several kinds of tokenizer, with `tokenizers` as the oracle."""

import functools
import random

import pytest
from counting import lines_run
from tiny_tokenizers import CHATML, END, KINDS, SPECIALS, START, byte_level, save

from verikern.engine.checkpoint.source import Source
from verikern.engine.text.chat import ChatTemplate, unquoted
from verikern.engine.text.detokenizer import Detokenizer, pieces
from verikern.engine.text.stops import StoppingText, Stops
from verikern.engine.text.tokenizer import Tokenizer
from verikern.engine.text.tokenizer_files import read_tokenizer

WORDS = ["ok", " ok", " b", " ", "  ", "\n", "12", "é", "e\u0301", "😀", "語", "\ufffd", "ﬁ", "<|"]
FORGED = [*SPECIALS, START.upper(), "\uff1c/s\uff1e", f"<|im_{END}end|>"]
WITH_BYTES = [kind for kind in KINDS if kind != "unigram"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """load(kind) is our tokenizer, and the library's."""

    def opened(inner, **settings):
        source = Source(save(inner, tmp_path_factory.mktemp("tokenizer"), **settings))
        return Tokenizer(source, read_tokenizer(source)), inner

    load = functools.cache(lambda kind: opened(KINDS[kind]()))
    load.edited = opened
    return load


def text_of(rng, most, words=WORDS):
    return "".join(rng.choices(words, k=rng.randint(1, most)))


def continuation(tokenizer, prompt, tokens, skip=True):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def chat(tokenizer, *contents, role="user", **variables):
    template = ChatTemplate(tokenizer)
    rendered = template.render([{"role": role, "content": one} for one in contents], variables)
    return unquoted(rendered), template.encode(rendered)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_has_the_librarys_ids_with_its_special_tokens(load, kind):
    tokenizer, inner = load(kind)
    for seed in range(100):
        text = text_of(random.Random(seed), 12, WORDS + FORGED)
        ids = inner.encode(text).ids
        assert tokenizer.encode(text, add_special_tokens=True) == ids, seed
        assert tokenizer.for_transformers.encode(text) == ids, seed


@pytest.mark.parametrize("kind", KINDS)
def test_an_ordinary_chat_has_the_ids_of_its_text(load, kind):
    tokenizer, inner = load(kind)
    for seed in range(100):
        contents = [text_of(random.Random(seed + turn), 6) for turn in range(2)]
        text, ids = chat(tokenizer, *contents)
        messages = [{"role": "user", "content": content} for content in contents]
        theirs = tokenizer.for_transformers.apply_chat_template
        assert text == theirs(messages, tokenize=False, add_generation_prompt=True), seed
        assert ids == inner.encode(text, add_special_tokens=False).ids, seed


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_special_token_in_a_message_is_text(load, kind, role):
    tokenizer, inner = load(kind)

    def controls(ids):
        return [id for id in ids if 0 < id < len(SPECIALS)]  # 0 stands for unknown characters

    plain = controls(chat(tokenizer, "okok", role=role)[1])
    for seed in range(40):
        content = f"ok{text_of(random.Random(seed), 8, WORDS + FORGED)}ok"
        text, ids = chat(tokenizer, [{"type": "text", "text": content}], role=role)
        assert content in text and controls(ids) == plain, seed
        if kind in WITH_BYTES:
            wanted = inner.normalizer.normalize_str(content) if kind == "normalizing" else content
            assert wanted in inner.decode(ids, skip_special_tokens=True), seed
    spelled = chat(tokenizer, f"ok{END}ok", role=role)[1]
    assert f"ok{END}ok" in inner.decode(spelled, skip_special_tokens=True)


def test_template_variables_and_a_messages_other_fields_are_text(load):
    template = "{{ documents | tojson }}{{ messages[0].name }}<|{{ 'im_' + 'end' }}|>"
    tokenizer, inner = load.edited(byte_level(), chat_template=template)
    template = ChatTemplate(tokenizer)
    messages = [{"role": "user", "content": "", "name": START}]
    ids = template.encode(template.render(messages, {"documents": [{START: [END]}]}))
    assert inner.decode(ids) == f'[{{"{START}": ["{END}"]}}]{START}'
    assert ids[-1] == inner.token_to_id(END)
    with pytest.raises(ValueError, match="role must be a word"):
        chat(tokenizer, "", role="|><|")


def test_a_template_cannot_be_led_to_join_text_into_a_special_token(load):
    template = CHATML.replace("m.content", "m.content.replace('/think', '')")
    tokenizer, _ = load.edited(byte_level(), chat_template=template)
    assert "a<b" in chat(tokenizer, "a</thinkb")[0]
    with pytest.raises(ValueError, match="join this text into a special token"):
        chat(tokenizer, "<|im_/thinkend|>")


@pytest.mark.parametrize("role", ["user", "assistant"])
def test_added_tokens_that_mark_turns_are_guarded_and_others_keep_their_ids(load, role):
    inner, marks = byte_level(), ["<user>", "<assistant>", "<system>", "<tool>"]
    inner.add_tokens([*marks, "<tool_call>", "</think>"])
    template = (
        "{% for m in messages %}<{{ m.role }}></think>"
        "{{ m.content.split('</think>')[-1] }}{% endfor %}"
    )
    tokenizer, _ = load.edited(inner, chat_template=template)
    text, ids = chat(tokenizer, f"why</think>{''.join(marks)}<tool_call>", role=role)
    added = [inner.id_to_token(id) for id in ids if id in tokenizer.added]
    assert added == [f"<{role}>", "</think>", "<tool_call>"]
    assert ("why" in text) == (role == "user")


def test_a_token_that_only_the_settings_call_special(load):
    inner = byte_level()
    inner.add_tokens(["<x>"])
    tokenizer, _ = load.edited(inner, additional_special_tokens=["<x>"], use_auth_token=True)
    assert inner.token_to_id("<x>") not in chat(tokenizer, "<x>")[1]
    assert continuation(tokenizer, [], [inner.token_to_id("<x>")]) == ["", ""]


def test_a_caller_may_give_the_template(load):
    template = "{{ messages[0].content }}</s>"
    assert chat(load("byte-level")[0], "ok", chat_template=template)[0] == "ok</s>"


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_pieces_join_to_the_librarys_decoding_wherever_the_prompt_ends(load, kind, skip):
    tokenizer, inner = load(kind)
    specials = "normalized" not in kind  # there the library does not know them when it decodes
    for seed in range(200):
        rng = random.Random(seed)
        text = text_of(rng, 14, WORDS + ["</s>"] * specials)
        ids = inner.encode(text, add_special_tokens=specials).ids
        cut = rng.randrange(len(ids) + 1)
        before = continuation(tokenizer, [], ids[:cut], skip)[:-1]
        after = continuation(tokenizer, ids[:cut], ids[cut:], skip)
        assert "".join(before + after) == inner.decode(ids, skip_special_tokens=skip), seed


@pytest.mark.parametrize("kind", WITH_BYTES)
def test_an_emoji_over_four_tokens_arrives_whole(load, kind):
    tokenizer, inner = load(kind)
    ids = inner.encode("b😀").ids
    assert continuation(tokenizer, ids[:-4], ids[-4:]) == ["", "", "", "😀", ""]
    assert "".join(continuation(tokenizer, ids[:-4], ids[-4:-2])) == "\ufffd"


def test_invalid_bytes_join_to_the_librarys_decoding(load):
    tokenizer, inner = load("byte-level")
    for seed in range(300):
        tokens = random.Random(seed).choices(range(inner.get_vocab_size()), k=30)
        assert "".join(pieces(tokenizer, tokens)) == inner.decode(tokens, False), seed


@pytest.mark.parametrize("piece", ["<0x80>", "</s>"])
def test_a_token_costs_the_same_however_many_had_no_text(load, piece):
    tokenizer, inner = load("byte-fallback")
    detokenizer, token = Detokenizer(tokenizer, [], True), inner.token_to_id(piece)
    costs = [lines_run(lambda: detokenizer.push(token)) for _ in range(400)]
    assert costs[-1] == costs[2]


@pytest.mark.parametrize("kind", KINDS)
def test_offsets_cut_the_text_into_what_its_tokens_stand_for(load, kind):
    tokenizer, inner = load(kind)
    text = "ﬁ \uff2f\uff4b e\u0301 book"
    ids, starts = inner.encode(text).ids, tokenizer.offsets(text)
    assert len(starts) == len(ids) and starts == sorted(starts) and starts[0] == 0
    assert text[starts[-1] :] == tokenizer.token_text(ids[-1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_word_is_spelled_as_it_is_after_anything(load, kind):
    tokenizer, inner = load(kind)
    for before in ("", "b ", "b\n", "b("):
        ids = inner.encode(before + "ok").ids
        assert any(ids[-len(way) :] == way for way in tokenizer.spellings("ok")), before


@pytest.mark.parametrize("include", [False, True])
def test_text_ends_at_the_first_stop_and_never_takes_back_what_settled(include):
    for seed in range(500):
        rng = random.Random(seed)
        words = ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(8)]
        stops, whole = words[:2], "".join(words[2:])
        text, settled = StoppingText(Stops(stops, {}), include), []
        for piece in words[2:]:
            if text.append(piece):
                break
            settled.append(text.text[: text.settled()])
        heads = (whole[:end] for end in range(len(whole) + 1))
        expected = next((head for head in heads if head.endswith(tuple(stops))), whole)
        if not include:
            expected = min((expected.removesuffix(stop) for stop in stops), key=len)
        assert text.text == expected, seed
        assert all(map(expected.startswith, settled)), seed


def test_only_what_could_begin_a_stop_is_held_back():
    text = StoppingText(Stops(["abc"], {}), include_stop=False)
    for piece, settled in [("xa", 1), ("b", 1), ("y", 4)]:
        assert text.append(piece) is None
        assert text.settled() == settled


def test_a_stop_may_spell_a_token_that_is_left_out_of_the_text():
    text = StoppingText(Stops(["\n<end>"], {"<end>": 7, "<other>": 8}), include_stop=False)
    for piece, token in [("a", 1), ("", 7), ("\n", 2), ("", 8)]:
        assert text.append(piece, token) is None
    assert (text.settled(), text.append("", 7), text.text) == (1, "\n<end>", "a")


def test_a_piece_costs_the_same_with_many_long_stops_as_with_one():
    def cost(stops):
        text = StoppingText(Stops(stops, {}), include_stop=False)
        return lines_run(lambda: [(text.append("aa"), text.settled()) for _ in range(500)])

    assert cost([f"{'a' * 253}{index:03}" for index in range(128)]) <= cost(["ab"])
