"""Tokenizers of several kinds, trained by their own libraries, with ChatML's special tokens."""

import io
import json

import sentencepiece
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

START, END = "<|im_start|>", "<|im_end|>"
SPECIALS = ["<unk>", "<s>", "</s>", START, END]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "ok ok book, the cook took it. Steps:\n\n1. Mix\n\n2. Bake (12 min)",
    "user assistant system <|> </> im_start im_end café é 語 fine",
] * 8


def _bpe(inner, **options):
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=SPECIALS, show_progress=False, **options
    )
    inner.train_from_iterator(CORPUS, trainer)
    return inner


def byte_level(normalizer=None):
    inner = Tokenizer(models.BPE())
    if normalizer:
        inner.normalizer = normalizer
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(False)]
    )
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.ByteLevel(trim_offsets=True)
    return _bpe(inner, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def normalizing():
    """Its special tokens are matched after case and width have been folded."""
    inner = byte_level(normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]))
    return _with_flags(inner, normalized=True)


def stripping():
    return _with_flags(byte_level(), rstrip=True)


def byte_fallback(modern=False):
    """Llama 2's kind. The older form puts "▁" after every special token as well."""
    merges = [("o", "k"), ("▁", "ok"), ("▁", "▁"), ("▁", "b")]
    tokens = [*SPECIALS, *(f"<0x{b:02X}>" for b in range(256)), *"▁okb", *map("".join, merges)]
    vocabulary = {token: id for id, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    inner.add_special_tokens(SPECIALS)
    if modern:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        inner.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return inner


def unigram():
    """T5's kind, which has its special tokens among its pieces."""
    inner = Tokenizer(models.Unigram())
    inner.normalizer = normalizers.NFKC()
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=80, special_tokens=SPECIALS, unk_token="<unk>", show_progress=False
    )
    inner.train_from_iterator(CORPUS, trainer)
    return inner


def _with_flags(inner, **flags):
    flags = {"normalized": False} | flags
    inner.add_special_tokens([AddedToken(token, special=True, **flags) for token in SPECIALS])
    return Tokenizer.from_str(inner.to_str())


KINDS = {
    "byte-level": byte_level,
    "normalizing": normalizing,
    "stripping": stripping,
    "byte-fallback": byte_fallback,
    "byte-fallback, normalized": lambda: _with_flags(byte_fallback(), normalized=True),
    "metaspace": lambda: byte_fallback(modern=True),
    "unigram": unigram,
}


def save(inner, folder, **settings):
    inner.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHATML} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    return folder


def sentencepiece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return model.getvalue()
