"""Tiny pipelines with random weights, saved by diffusers as real ones are."""

import json

import diffusers
import torch
import transformers
from tiny_models import VOCAB, byte_level_tokenizer

KINDS = ["dit", "flux", "qwen"]
BLOCKS, STEPS, TEXT_WIDTH = 3, 4, 16
_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
_JOINT = {"joint_attention_dim": TEXT_WIDTH, "axes_dims_rope": (4, 2, 2), **_HEADS}
_ENCODER = {"vocab_size": VOCAB, "hidden_size": TEXT_WIDTH, "intermediate_size": 16}
_ENCODER |= {"num_hidden_layers": 1, "num_attention_heads": 2, "bos_token_id": 1, "eos_token_id": 2}


def save(kind, folder):
    torch.manual_seed(0)
    {"dit": _dit, "flux": _flux, "qwen": _qwen}[kind]().save_pretrained(folder)
    if kind == "dit":  # the published DiTs have this, but `save_pretrained` drops it
        edit_index(folder, id2label={"1": "goldfish, Carassius auratus", "2": "white shark"})
    return folder


def edit_index(folder, **entries):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | entries))


def load(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, low_cpu_mem_usage=False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def request(kind, seed=0, tokens=5, side=16, guided=False, **overrides):
    """A pipeline's arguments. `guided` adds the pass for a negative prompt."""
    generator = torch.Generator().manual_seed(seed)
    arguments = {"generator": generator, "num_inference_steps": STEPS}
    if kind == "dit":
        return arguments | {"class_labels": [seed + 1], "output_type": "pt"} | overrides
    arguments |= {"height": side, "width": side, "output_type": "latent"}
    arguments["true_cfg_scale"] = 3.0 if guided else 1.0
    for prefix in ("", "negative_")[: 1 + guided]:
        arguments[f"{prefix}prompt_embeds"] = torch.randn(
            1, tokens, TEXT_WIDTH, generator=generator
        )
        if kind == "flux":
            arguments[f"{prefix}pooled_prompt_embeds"] = torch.randn(1, 16, generator=generator)
        else:
            arguments[f"{prefix}prompt_embeds_mask"] = torch.ones(1, tokens, dtype=torch.long)
    return arguments | overrides


def add_ip_adapter(flux):
    """Gives Flux's transformer a random one, for image embeddings of `TEXT_WIDTH`."""
    torch.manual_seed(0)
    image = {"norm.weight": torch.ones(TEXT_WIDTH), "norm.bias": torch.zeros(TEXT_WIDTH)}
    image["proj.weight"] = torch.randn(4 * TEXT_WIDTH, TEXT_WIDTH)
    image["proj.bias"] = torch.zeros(4 * TEXT_WIDTH)
    layer = torch.nn.Linear(TEXT_WIDTH, flux.inner_dim).state_dict()
    attention = {f"0.to_{x}_ip.{name}": value for x in "kv" for name, value in layer.items()}
    weights = {"image_proj": image, "ip_adapter": attention}
    flux._load_ip_adapter_weights([weights], low_cpu_mem_usage=False)


def _tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.pad_token, tokenizer.model_max_length = "<unk>", 77
    return tokenizer


def _vae(**settings):
    return diffusers.AutoencoderKL(
        block_out_channels=(4, 4),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=1,
        **settings,
    )


def _dit():
    transformer = diffusers.DiTTransformer2DModel(
        sample_size=8, num_layers=BLOCKS, out_channels=8, **_HEADS
    )
    return diffusers.DiTPipeline(transformer, _vae(), diffusers.DDIMScheduler())


def _flux():
    t5 = transformers.T5Config(
        vocab_size=VOCAB, d_model=TEXT_WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2
    )
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(latent_channels=1, shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**_ENCODER)),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer_2=_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=4,
            num_layers=1,
            num_single_layers=BLOCKS - 1,
            pooled_projection_dim=16,
            guidance_embeds=True,
            **_JOINT,
        ),
    )


def _qwen():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**_ENCODER, "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": TEXT_WIDTH,
        },
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 2],
            num_res_blocks=1,
            temperal_downsample=[False],
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, num_layers=BLOCKS, **_JOINT
        ),
    )
