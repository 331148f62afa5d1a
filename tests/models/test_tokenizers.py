"""Tokenizers that are rebuilt from GGUF metadata, beside the originals, on text in many scripts."""

import io
from pathlib import Path

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from language_models import TEXTS, byte_level_metadata
from tilework.llm.files.architectures import ARCHITECTURES
from tilework.llm.files.gguf_tokenizer import text_format
from tilework.llm.files.settings import Settings
from tilework.llm.text import TextCodec

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines()
SAMPLES = [*TEXTS, *PROSE, " ".join(TEXTS), "e\N{COMBINING ACUTE ACCENT}", *(text[::-1] for text in TEXTS)]


def rebuilt(metadata):
    return TextCodec(text_format(Settings(metadata, "a.gguf"), ARCHITECTURES["llama"]))


def assert_same(original, pre):
    codec = rebuilt(byte_level_metadata(original, pre))
    for text in *SAMPLES, "a<|endoftext|> b":
        assert codec.encode(text) == (ids := original.encode(text).ids)
        assert codec.decode(ids) == original.decode(ids)


@pytest.mark.parametrize(
    ("name", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")]
)
def test_a_published_byte_level_tokenizer(name, pre):
    assert_same(Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")), pre)


def test_the_tokenizer_of_qwen():
    """Its rules are those of transformers' class, and its vocabulary is trained here."""
    trained = transformers.Qwen2Tokenizer().train_new_from_iterator([TEXTS + PROSE], 2000, show_progress=False)
    assert_same(trained.backend_tokenizer, "qwen2")


@pytest.mark.parametrize("has_prefix", [True, False], ids=["as for llama", "as for gemma"])
def test_sentencepiece(has_prefix):
    symbols = [] if has_prefix else ["\n", "\n\n", "\t"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:-3] + PROSE),
        model_writer=(saved := io.BytesIO()),
        model_type="bpe",
        vocab_size=1500,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=has_prefix,
        user_defined_symbols=symbols,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    pieces = original.id_to_piece([*range(len(original))])
    tests = {"UNKNOWN": original.is_unknown, "CONTROL": original.is_control, "BYTE": original.is_byte}
    tests |= {"USER_DEFINED": lambda at: pieces[at] in symbols, "NORMAL": lambda _: True}
    metadata = {
        "model": "llama",
        "tokens": pieces,
        "scores": original.get_score([*range(len(pieces))]),
        "token_type": [next(TokenType[x].value for x in tests if tests[x](at)) for at in range(len(pieces))],
        "add_space_prefix": has_prefix,
    }
    codec = rebuilt({f"tokenizer.ggml.{name}": value for name, value in metadata.items()})
    for text in SAMPLES:
        assert codec.encode(text) == original.encode(text, add_bos=True)
        assert codec.decode(codec.encode(text)) == text
