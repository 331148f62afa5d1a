"""Tokenizers from GGUF metadata, chat templates, and text as a stream."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilework as tw
from language_models import TEXTS, byte_level_metadata, small_tokenizer, write_folder
from tilework.llm.chat_template import ChatTemplate
from tilework.llm.files.architectures import ARCHITECTURES
from tilework.llm.files.gguf_tokenizer import text_format
from tilework.llm.files.safetensors_folder import SafetensorsFolder
from tilework.llm.files.settings import Settings
from tilework.llm.streaming import Detokenizer, StopStrings
from tilework.llm.text import TextCodec

BYTE_LEVEL = byte_level_metadata(small_tokenizer(), "smollm")
PIECES = {"▁": -9.0, "a": -8.0, "b": -7.0, "c": -6.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0, "▁▁": -1e9, "▁▁▁": -1e9}
TOKENS = ["<unk>", "<s>", "</s>", "<|end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [2, 3, 3, 3] + [6] * 256 + [1] * len(PIECES),
    "tokenizer.ggml.scores": [0.0] * 260 + list(PIECES.values()),
}
HELLO = [{"role": "user", "content": "<é>"}]


def codec_of(metadata, architecture="llama", **changes):
    changed = metadata | {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    return TextCodec(text_format(Settings(changed, "a.gguf"), ARCHITECTURES[architecture]))


CODECS = {"byte level": codec_of(BYTE_LEVEL), "sentencepiece": codec_of(SENTENCEPIECE)}


def test_a_byte_level_tokenizer_is_rebuilt():
    for text in *TEXTS, "a<|im_end|> b":
        assert CODECS["byte level"].encode(text) == small_tokenizer().encode(text).ids


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("abc", {}, "<s> ▁a bc"),
        ("ab", {}, "<s> ▁ ab"),
        ("   c", {}, "<s> ▁▁▁ ▁ c"),
        ("é", {}, "<s> ▁ <0xC3> <0xA9>"),
        ("a", {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "a </s>"),
        ("<|end|>\na", {}, "<s> <|end|> ▁ <0x0A> a"),
        ("<|end|>\na", {"architecture": "phi3"}, "<s> <|end|> ▁a"),
    ],
)
def test_sentencepiece_joins_the_pair_with_the_highest_score(text, options, expected):
    assert [TOKENS[each] for each in codec_of(SENTENCEPIECE, **options).encode(text)] == expected.split()


def test_the_end_of_a_turn_stops_a_text_even_if_the_file_does_not_say():
    assert {TOKENS[each] for each in CODECS["sentencepiece"].stop_ids} == {"</s>", "<|end|>"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "bert"}, "tokenizer.ggml.model = 'bert' is not supported"),
        ({"pre": "novel"}, "tokenizer.ggml.pre = 'novel' is not supported"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"merges": ["x yz"]}, "merges has 'x yz'"),
        ({"token_type": [1]}, "token_type must be a list of 320"),
    ],
)
def test_a_tokenizer_is_refused_by_name(changes, message):
    with pytest.raises(tw.ModelError, match=message):
        codec_of(BYTE_LEVEL, **changes)


def test_a_folder_gives_its_newest_template_and_all_its_stop_tokens(tmp_path):
    (write_folder(tmp_path) / "chat_template.jinja").write_text("{{ eos_token }}")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [0, 7]}')
    codec = TextCodec(SafetensorsFolder(tmp_path).read_text_format())
    assert (codec.encode_chat(HELLO, {}), codec.stop_ids) == ([2], {0, 2, 7})


@pytest.mark.parametrize(("settings", "expected"), [("{}", [1, 2]), ('{"added_tokens_decoder": {}}', [])])
def test_an_older_folder_names_its_special_tokens_in_a_file_of_their_own(tmp_path, settings, expected):
    (write_folder(tmp_path) / "chat_template.jinja").write_text("{{ bos_token }}{{ eos_token }}")
    (tmp_path / "tokenizer_config.json").write_text(settings)
    names = '{"bos_token": {"content": "<|im_start|>"}, "eos_token": "<|im_end|>"}'
    (tmp_path / "special_tokens_map.json").write_text(names)
    assert TextCodec(SafetensorsFolder(tmp_path).read_text_format()).encode_chat(HELLO, {}) == expected


def test_a_folder_gives_only_the_tokenizer_that_it_was_opened_with(tmp_path):
    files, path = SafetensorsFolder(write_folder(tmp_path)), tmp_path / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b"im_end", b"an_end"))
    with pytest.raises(tw.ModelError, match="has changed since the model was loaded"):
        files.read_text_format()
    write_folder(tmp_path)
    assert TextCodec(files.read_text_format()).encode("<|im_end|>") == [2]


def test_a_template_has_the_helpers_of_transformers():
    source = """{% for message in messages %}
    {% generation %}{{ bos_token }}{{ message.content | tojson }}{{ mood }}{% endgeneration %}
    {% break %}
{% endfor %}
{{ strftime_now('%Y') | length }}{{ tools is none }}"""
    assert ChatTemplate(source, {"bos_token": "^"}).render(HELLO * 2, {"mood": "!"}) == '^"<é>"!4True'


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", tw.InputError, "refuses .*: roles must alternate"),
        ("{{ messages[0].content + 1 }}", tw.InputError, "fails on these messages"),
        ("{{ messages.__class__.__name__ }}", tw.ModelError, "sandbox"),
        ("{{ messages.clear() }}", tw.ModelError, "sandbox"),
        ("{% if %}", tw.ModelError, "is invalid"),
    ],
)
def test_a_template_that_fails(source, kind, message):
    with pytest.raises(kind, match=message):
        ChatTemplate(source, {}).render(list(HELLO), {})


@pytest.mark.parametrize("kind", CODECS)
@pytest.mark.parametrize("prompt", ["", "ab", "🦙", "c "])
def test_pieces_are_whole_characters_and_join_to_the_text(kind, prompt):
    codec = CODECS[kind]
    for text in TEXTS:
        before, ids = codec.encode(prompt), codec.encode(f"{prompt} {text}")
        if ids[: len(before)] != before:  # the space joined the prompt's last token
            before = before[:-1]
        stream = Detokenizer(codec.decode, before)
        pieces = [stream.add(token) for token in ids[len(before) :]]
        assert codec.decode(before) + "".join(pieces) == f"{prompt} {text}"
        assert stream.rest() == ""


@pytest.mark.parametrize(
    ("prompt", "written", "expected"),
    [("a\ufffd", ["▁a"], " a"), ("🦙", ["<0xF0>"], "\ufffd"), ("🦙", ["<0xF0>", "b"], "\ufffdb")],
)
def test_a_broken_character_changes_no_text_around_it(prompt, written, expected):
    codec = CODECS["sentencepiece"]
    stream = Detokenizer(codec.decode, codec.encode(prompt))
    assert "".join(stream.add(TOKENS.index(token)) for token in written) + stream.rest() == expected


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=2))
def test_a_stream_ends_before_its_first_stop_string(pieces, stops):
    stream, seen, shown = StopStrings(stops), "", ""
    for piece in pieces:
        seen, shown = seen + piece, shown + stream.add(piece)
        if starts := [seen.index(stop) for stop in stops if stop in seen]:
            assert (stream.found, shown) == (True, seen[: min(starts)])
            return
        assert (stream.found, shown + stream.held) == (False, seen)
        assert not stream.held or any(stop.startswith(stream.held) for stop in stops)
