"""What runs under qemu: on_arm.py MODEL CONFORM_ARGUMENTS... It prints one JSON object."""

import contextlib
import io
import json
import sys

import verikern as vk
from verikern.cli.main import main
from verikern.ops.catalog import describe
from verikern.registry.threads import forced_threads

PROMPTS = [{"prompt_token_ids": [3 + i * n % 200 for i in range(n)]} for n in (41, 7, 18)]
OPTIONS = {"bf16": {}, "int8": {"quantization": "int8", "kv_cache_dtype": "int8"}}
OPTIONS["int4"] = {"quantization": "int4"}


def answers(model, **options):
    """The first prompt's, alone on one thread and in a batch on three."""
    llm = vk.LLM(model, enable_prefix_caching=False, max_model_len=64, **options)
    params = vk.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, prompt_logprobs=0)

    def first(prompts, threads):
        with forced_threads(threads):
            out = llm.generate(prompts, params, use_tqdm=False)[0]
        pairs = zip(out.prompt_logprobs[1:], out.prompt_token_ids[1:], strict=True)
        return [list(out.outputs[0].token_ids), [own[id].logprob for own, id in pairs]]

    kernels = {one.spec.op: one.require().name for one in llm._engine.plan.selections}
    return {"kernels": kernels, "alone": first(PROMPTS[:1], 1), "batch": first(PROMPTS, 3)}


if __name__ == "__main__":
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["conform", "--json", *sys.argv[2:]])
    models = {name: answers(sys.argv[1], **options) for name, options in OPTIONS.items()}
    report = {"features": sorted(describe().features), "models": models}
    print(json.dumps(report | json.loads(printed.getvalue())))
