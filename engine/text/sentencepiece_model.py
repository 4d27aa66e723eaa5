"""A SentencePiece model as a `tokenizers` one. Some releases of transformers drop its settings."""

import re
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "▁"


def converted(data: bytes, settings: dict[str, Any]) -> tuple[Tokenizer, dict[str, str]]:
    """With the tokens that it names itself. `settings` are those of tokenizer_config.json."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(data)
    spec, trainer, kinds = proto.normalizer_spec, proto.trainer_spec, ModelProto.SentencePiece
    whole = [one.piece for one in proto.pieces if one.type == kinds.USER_DEFINED]
    tokenizer = Tokenizer(_model(proto, ignore_merges=bool(whole)))
    tokenizer.add_special_tokens(
        [one.piece for one in proto.pieces if one.type in (kinds.CONTROL, kinds.UNKNOWN)]
    )
    steps: list[Any] = []
    splits: list[Any] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    # A model that was tuned with legacy=false has no space added after a special token.
    if spec.add_dummy_prefix and settings.get("legacy") is False:
        splits.append(pre_tokenizers.Metaspace(prepend_scheme="first", split=False))
    elif spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    if whole:
        either = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
        splits.append(pre_tokenizers.Split(Regex(either), "isolated"))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(splits)
    tokenizer.decoder = pieces_decoder(spec.add_dummy_prefix)
    ends = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    named = {role: proto.pieces[id].piece for role, id in ends.items() if id >= 0}
    starts = "bos_token" in named and settings.get("add_bos_token", True)
    stops = "eos_token" in named and settings.get("add_eos_token", False)
    tokenizer.post_processor = processors.TemplateProcessing(
        [named.get("bos_token")] * starts + ["$A"] + [named.get("eos_token")] * stops,
        special_tokens=[(piece, ends[role]) for role, piece in named.items()],
    )
    return tokenizer, named


def pieces_decoder(prefixed: bool) -> Any:
    """`prefixed` is whether a text is given a space before it is split."""
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*back, decoders.Strip(" ", int(prefixed))])


def merges_of(ids: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """Any two neighbours that spell a piece may merge, and the best piece goes first."""
    return [
        (piece[:at], piece[at:])
        for piece in sorted(ids, key=lambda piece: -scores[ids[piece]])
        for at in range(1, len(piece))
        if piece[:at] in ids and piece[at:] in ids
    ]


def _model(proto: Any, ignore_merges: bool) -> Any:
    trainer, pieces = proto.trainer_spec, [(one.piece, one.score) for one in proto.pieces]
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(pieces, trainer.unk_id, trainer.byte_fallback)
    if trainer.model_type != trainer.BPE:
        raise ValueError("only BPE and unigram models are implemented")
    ids = {piece: id for id, (piece, _) in enumerate(pieces)}
    return models.BPE(
        ids,
        merges_of(ids, [score for _, score in pieces]),
        unk_token=pieces[trainer.unk_id][0],
        fuse_unk=True,
        byte_fallback=trainer.byte_fallback,
        ignore_merges=ignore_merges,
    )
