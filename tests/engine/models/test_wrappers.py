"""A multimodal checkpoint, as transformers saves it, runs as its text model."""

import json

import pytest
import torch
from tiny_models import DELTA, KINDS, SHARED, build, byte_level_tokenizer, random_ids
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import verikern as vk
from verikern.bench.quality import logits
from verikern.engine.quantizing.quantize import quantize
from verikern.reference.formats.weight_formats import WeightFormat

TOKENS = random_ids(60)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 14}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}
QWEN = TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 96, "num_position_embeddings": 16}
WRAPPERS = {
    "gemma3": ("gemma3", KINDS["sandwich"], SIGLIP),
    "gemma4": ("gemma4", KINDS["borrowing"], TOWER | {"num_hidden_layers": 1}),
    "mistral3": ("mistral3", ("mistral", {}), SIGLIP | {"model_type": "pixtral"}),
    "ministral3": ("mistral3", KINDS["growing"], SIGLIP | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3_5", KINDS["delta"], QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", ("qwen3_5_moe_text", DELTA | SHARED), QWEN),
}


def wrapped(name):
    """A text model, and a multimodal one around it."""
    model_type, (text_type, settings), tower = WRAPPERS[name]
    text = build(text_type, **settings)
    config = AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = AutoModelForImageTextToText.from_config(config).eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    return text, whole


@pytest.mark.parametrize("name", WRAPPERS)
def test_only_the_text_model_runs(name, tmp_path):
    text, whole = wrapped(name)
    whole.save_pretrained(tmp_path)
    tokenizer = byte_level_tokenizer()
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))

    llm = vk.LLM(tmp_path, backend="reference")
    text.save_pretrained(alone := tmp_path / "text")  # test_families holds this to transformers
    expected = logits(vk.LLM(alone, backend="reference")._engine, TOKENS)
    assert torch.equal(logits(llm._engine, TOKENS), expected)
    whole.save_pretrained(other := tmp_path / "other", save_original_format=False)
    assert torch.equal(logits(vk.LLM(other, backend="reference")._engine, TOKENS), expected)
    if name.startswith("qwen"):  # fine-tunes are made so, and keep the wrapper's names
        AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tuned := tmp_path / "tuned")
        assert torch.equal(logits(vk.LLM(tuned, backend="reference")._engine, TOKENS), expected)
    (answer,) = llm.chat([{"role": "user", "content": "a"}], use_tqdm=False)
    assert answer.prompt == "<s>[user]a\n[assistant]"
    with pytest.raises(ValueError, match="'image_url'"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}])
    assert not vk.notices()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "mistral3", "qwen3_5_moe"])
def test_quantizing_keeps_the_tower_for_transformers(name, tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    wrapped(name)[1].save_pretrained(tmp_path, save_original_format=name != "gemma3")
    byte_level_tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("A few words. " * 60)
    quantize(str(tmp_path), out := tmp_path / "out", text)
    theirs, report = AutoModelForImageTextToText.from_pretrained(
        out, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not [key for keys in report.values() for key in keys if "embed_scale" not in key]
    theirs.config.text_config.pad_token_id = 0  # Gemma 4 needs one
    monkeypatch.setattr(WeightFormat, "quantizes_activations", False)
    ours = logits(vk.LLM(out, backend="reference", dtype="float32")._engine, TOKENS)
    with torch.no_grad():  # it leaves about thirty matrices in bf16 as it decodes them
        expected = torch.nn.Module.float(theirs)(torch.tensor([TOKENS])).logits[0]
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).median() < 30**0.5 * 2**-9
