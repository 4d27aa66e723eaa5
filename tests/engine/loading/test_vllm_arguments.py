"""Each of vLLM's arguments does what it says, or gets a message."""

import json

import huggingface_hub as hub
import pytest
import torch
from huggingface_hub import errors
from scripted_models import CLOCK, FAMILIES, save_scripted, script
from tiny_models import byte_fallback_tokenizer, copy, generate

import verikern as vk
from verikern.engine.loading.model import Model
from verikern.engine.planning import placement, report
from verikern.engine.planning.options import Options
from verikern.engine.runtime import engine

HI = [{"role": "user", "content": "hi"}]
ONE = vk.SamplingParams(max_tokens=1)
ANGLED = "{% for m in messages %}<{{ m.content }}>{% endfor %}"


@pytest.fixture(scope="module")
def llm(tiny):
    return vk.LLM(tiny("dense"))


def draws(llm, **params):
    outs = generate(llm, ["a", "a"], temperature=5, n=2, ignore_eos=True, **params)
    return [tuple(one.token_ids) for out in outs for one in out.outputs]


def test_a_seed_repeats_a_run_and_leaves_torchs_generator_alone(tiny, llm):
    state = torch.get_rng_state()
    first, second, other = (vk.LLM(tiny("dense"), seed=seed) for seed in (0, 0, 1))
    run = draws(first) + draws(first)
    assert torch.equal(state, torch.get_rng_state())
    assert run == draws(second) + draws(second)
    assert len({*run, *draws(other)}) == 12
    assert draws(first, seed=5) == draws(llm, seed=5)


def test_revisions_on_the_hub(tiny, tmp_path, monkeypatch):
    commits = {None: tiny("dense"), "v2": tiny("moe")}
    commits |= {folder.name: folder for folder in commits.values()}

    def download(repository, name, revision=None):
        if not (path := commits[revision] / name).exists():
            raise errors.EntryNotFoundError(name)
        return str(path)

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for options, weights, tokenizer in (
        ({}, "dense", "dense"),
        ({"revision": "v2", "tokenizer": "some/model"}, "moe", "moe"),
        ({"tokenizer": "other/model", "revision": "v2"}, "moe", "dense"),
        ({"tokenizer_revision": "v2"}, "dense", "moe"),
    ):
        model = Model("some/model", Options(**options))
        assert model.plan.weight_bytes == Model(tiny(weights), Options()).plan.weight_bytes
        assert model.prompts().tokenizer.source.folder == tiny(tokenizer)


def test_another_tokenizer(tiny, tmp_path):
    theirs = byte_fallback_tokenizer()
    theirs.save_pretrained(folder := tmp_path / "tokenizer")
    llm = vk.LLM(copy(tiny("dense"), tmp_path, without=["tokenizer*"]), tokenizer=folder)
    assert generate(llm, ["a b"])[0].prompt_token_ids == theirs.encode("a b")
    with pytest.raises(FileNotFoundError, match=r"tokenizer\.json is missing"):
        vk.LLM(tiny("dense"), tokenizer=tmp_path)


def test_another_chat_template(tiny, llm, tmp_path):
    (path := tmp_path / "template.jinja").write_text(ANGLED + "\r\n", encoding="utf-8-sig")
    for template in (ANGLED, path, str(path)):
        assert vk.LLM(tiny("dense"), chat_template=template).chat(HI, ONE)[0].prompt == "<hi>"
    assert llm.chat(HI, ONE, chat_template=ANGLED)[0].prompt == "<hi>"
    with pytest.raises(ValueError, match="a Jinja template's text"):
        llm.chat(HI, ONE, chat_template=str(path))


def test_where_a_chats_prompt_ends(llm):
    assert llm.chat(HI, ONE, add_generation_prompt=False)[0].prompt == "<s>[user]hi\n"
    begun = [*HI, {"role": "assistant", "content": "Oh"}]
    (out,) = llm.chat(begun, ONE, add_generation_prompt=False, continue_final_message=True)
    assert out.prompt == "<s>[user]hi\n[assistant]Oh"


@pytest.mark.parametrize("eager", [False, True])
def test_enforce_eager_captures_no_graphs(tiny, monkeypatch, eager):
    captures = []
    monkeypatch.setattr(engine, "capturer_for", lambda *_: object())
    monkeypatch.setattr(engine.Runner, "capture", captures.append)
    vk.LLM(tiny("dense"), enforce_eager=eager)
    assert len(captures) == (not eager)


def test_the_share_of_a_cpus_memory(tiny, tmp_path, monkeypatch):
    folder, free = copy(tiny("dense"), tmp_path, max_position_embeddings=10**6), 2**27
    monkeypatch.setattr(placement, "available_memory", lambda: free)
    for share in (0.1, 0.9):
        plan = Model(folder, Options(gpu_memory_utilization=share)).plan
        assert 0 <= share * free - plan.needed_bytes < plan.cache.block_bytes
    small = Model(folder, Options(gpu_memory_utilization=0.001))
    assert "gpu_memory_utilization=0.001 allows 131.07 KiB" in report.as_text(small.plan)
    with pytest.raises(MemoryError, match="gpu_memory_utilization"):
        small.load()
    vk.LLM(folder, gpu_memory_utilization=0.001, kv_cache_memory_bytes=2**20)


@pytest.mark.parametrize(("free", "share", "cache"), [(900, 0.5, 400), (400, 0.9, 280)])
def test_the_share_of_a_gpu_is_of_all_its_memory(monkeypatch, free, share, cache):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 1000))
    assert placement.cache_memory(torch.device("cuda", 0), free, 100, share) == cache


def test_trusted_code_is_still_not_run(tiny, tmp_path):
    folder = copy(tiny("dense"), tmp_path, auto_map={"AutoModelForCausalLM": "own.Novel"})
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(vk.UnsupportedError, match="auto_map"):
        vk.LLM(folder, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()
    assert vk.notices() == ["trust_remote_code has no effect: a checkpoint's code is never run."]


def test_values_that_ask_for_nothing_pass_in_silence(tiny):
    nothing = {"pipeline_parallel_size": 1, "hf_overrides": {}, "trust_remote_code": False}
    defaults = {"enable_prefix_caching": None, "max_num_seqs": None, "max_model_len": -1}
    llm = vk.LLM(tiny("dense"), tokenizer_mode="auto", cpu_offload_gb=0, **nothing, **defaults)
    assert llm.generate("a", ONE, lora_request=None)[0].finished
    assert llm._engine.plan.options == Options() and not vk.notices()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"enable_lora": True}, vk.UnsupportedError, "enable_lora is not implemented; merge"),
        ({"hf_token": "secret"}, vk.UnsupportedError, "hf_token is not implemented; set HF_TOKEN"),
        ({"max_model_length": 8}, ValueError, "did you mean max_model_len"),
        ({"nnodes": 2}, ValueError, "no argument nnodes"),
        ({"revision": "v2"}, ValueError, "is a folder, and so has no revision 'v2'"),
        ({"tokenizer": object()}, ValueError, "tokenizer must be a string"),
        ({"chat_template": ""}, ValueError, "chat_template must be a string"),
        ({"chat_template": "{% for %}"}, ValueError, "the chat template refused"),
        ({"seed": 1.5}, ValueError, "seed must be an integer"),
        *(({"gpu_memory_utilization": x}, ValueError, "at most 1") for x in (0, 90, "1", True)),
    ],
)
def test_a_refused_argument(tiny, arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        vk.LLM(tiny("dense"), **arguments)
    assert "secret" not in str(raised.value)


def test_refused_arguments_of_a_call(llm):
    with pytest.raises(vk.UnsupportedError, match="merge the adapter"):
        llm.generate("a", lora_request=object())
    with pytest.raises(ValueError, match="did you mean chat_template"):
        llm.chat(HI, chat_templat=ANGLED)


def test_paths_reach_the_other_ranks(tmp_path):
    data = json.loads(json.dumps(Options(tokenizer=tmp_path, chat_template=tmp_path).as_data()))
    assert data["tokenizer"] == data["chat_template"] == str(tmp_path)


def test_tools_and_reasoning_in_a_chat_and_in_a_stream(tmp_path):
    save_scripted("Hermes", tmp_path)
    llm, params = vk.LLM(tmp_path), vk.SamplingParams(temperature=0, max_tokens=400)
    script(llm._engine, FAMILIES["Hermes"].reply("Wait.", "Hm.", [("clock", {})] * 2))

    def streamed(*arguments, **keywords):
        pieces = list(stream := llm.stream(*arguments, **keywords))
        assert "".join(pieces) == stream.output.outputs[0].text
        return [stream.output]

    for ask in (llm.chat, streamed):
        reply = ask(HI, params, tools=[CLOCK])[0].outputs[0]
        assert (reply.reasoning, reply.text) == ("Hm.", "Wait.")
        assert [call.name for call in reply.tool_calls] == ["clock"] * 2
        for name in ("parallel_tool_calls", "tool_choice"):
            with pytest.raises(ValueError, match=f"{name} must"):
                ask(HI, params, tools=[CLOCK], **{name: 2})
        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            assert ask(HI, ONE, **off)[0].prompt.endswith("</think>\n\n")
    events = list(llm.stream(HI, params, tools=[CLOCK]).events())
    assert (events[0], events[-1]) == (vk.events.ReasoningText("H"), vk.events.CallClosed(1))
    with pytest.raises(ValueError, match="need a list of messages"):
        llm.stream("hi", tools=[CLOCK])


@pytest.mark.parametrize(
    ("name", "hint"),
    [("best_of", "use n"), ("max_new_tokens", "did you mean max_tokens"), ("extra_args", "docs/")],
)
def test_a_sampling_field_that_does_not_exist(name, hint):
    with pytest.raises(ValueError, match=f"SamplingParams has no {name}; {hint}"):
        vk.SamplingParams(**{name: 2})
    with pytest.raises(ValueError, match=f"SamplingParams has no {name}; {hint}"):
        setattr(vk.SamplingParams(), name, 2)


def test_sampling_params_can_be_assigned_to_and_a_request_keeps_its_own(llm):
    params = llm.get_default_sampling_params()
    params.min_tokens, params.seed, params.stop = 20, -1, "zz"
    with pytest.raises(ValueError, match="min_tokens must be at most max_tokens"):
        llm.generate("a", params)
    params.max_tokens = 20
    with pytest.raises(ValueError, match="temperature must be"):
        params.temperature = -1
    made = vk.SamplingParams(min_tokens=20, max_tokens=20, stop=["zz"])
    assert params == made and torch.equal(params._encoded, made._encoded)
    assert llm.get_default_sampling_params() != params
    stream = llm.stream("a", params)
    params.allowed_token_ids, params.logprobs = [5], 1
    list(stream)
    [reply] = stream.output.outputs
    assert len(reply.token_ids) == 20 and len(set(reply.token_ids)) > 1 and reply.logprobs is None
