"""vLLM's /tokenize and /detokenize."""

from dataclasses import replace

from ...engine.text.detokenizer import pieces
from ...engine.text.prompts import PromptEncoder
from ...reference.sampling.sampling_params import token_ids
from ..call import Json, Prompt
from ..errors import ApiError
from ..fields import Fields
from ..prepare import encoded
from . import chat

#: Clients count to learn whether a text fits, so it may be this much longer than the context.
BEYOND_THE_CONTEXT = 1 << 18


def ids_of(prompt: Prompt, encoder: PromptEncoder) -> list[int]:
    roomy = replace(encoder, max_model_len=encoder.max_model_len + BEYOND_THE_CONTEXT)
    try:
        return encoded(prompt, roomy).token_ids
    except ApiError:
        raise _too_many(encoder) from None


def tokenize(fields: Fields, encoder: PromptEncoder) -> Json:
    tokenizer, named = encoder.tokenizer, fields.take("return_token_strs", bool, False)
    if "messages" in fields:
        conversation = chat.conversation(fields)
        fields.finish({"add_special_tokens": [False]})
        ids = ids_of(conversation, encoder)
    elif (text := fields.take("prompt", str)) is not None:
        special = fields.take("add_special_tokens", bool, True)
        fields.finish({})
        ids = ids_of(text, encoder) if text else []  # which refuses too long a text early
        if not (text and special):
            ids = tokenizer.encode(text, add_special_tokens=special)
    else:
        fields.finish({})
        raise ApiError(400, "give a prompt or messages", "prompt")
    strings = list(map(tokenizer.require().backend.id_to_token, ids)) if named else None
    size = {"count": len(ids), "max_model_len": encoder.max_model_len}
    return size | {"tokens": ids, "token_strs": strings}


def detokenize(fields: Fields, encoder: PromptEncoder) -> Json:
    given = fields.need("tokens", list)
    fields.finish({})
    encoder.tokenizer.require()
    if len(given) > encoder.max_model_len + BEYOND_THE_CONTEXT:
        raise _too_many(encoder)
    ids = token_ids("tokens", given, encoder.vocab_size)
    return {"prompt": "".join(pieces(encoder.tokenizer, ids))}


def _too_many(encoder: PromptEncoder) -> ApiError:
    most = encoder.max_model_len + BEYOND_THE_CONTEXT
    message = f"the prompt is too long: this route takes up to {most:,} tokens"
    return ApiError(400, message, code="context_length_exceeded")
