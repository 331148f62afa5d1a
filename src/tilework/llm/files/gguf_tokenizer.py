"""Rebuilds a model's tokenizer from the vocabulary in its GGUF file."""

from collections.abc import Sequence
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tilework.llm.files.architectures import Architecture
from tilework.llm.files.description import TextFormat
from tilework.llm.files.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
# A file names at most three stop tokens, and often leaves out the one that ends a turn.
_ENDS_OF_TURN = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
)
_NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")

# The parts of the patterns that split text into words.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PUNCTUATION, _BLANKS = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_PUNCTUATION}|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_PUNCTUATION}[\r\n]*|{_BLANKS}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_PUNCTUATION}[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class _PreTokenizer:
    """What a byte-level BPE does before it merges. A GGUF file gives only a name for this."""

    patterns: tuple[str, ...]  # each splits the pieces of the one before
    keeps_known_words: bool = False  # a word in the vocabulary is one token, even if no merges lead to it
    composes: bool = False  # to Unicode's NFC
    adds_bos: bool = False  # unless the file says


PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer((_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _PreTokenizer((r"\p{N}", _GPT2))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _PreTokenizer((_words(3),), True, adds_bos=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), _PreTokenizer((_words(3),))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _PreTokenizer((_words(1),), composes=True)),
    "tekken": _PreTokenizer((_cased_words(1),), True, adds_bos=True),
    "gpt-4o": _PreTokenizer((_cased_words(3, f"{_CONTRACTION}?"),)),
}


def text_format(metadata: Settings, architecture: Architecture) -> TextFormat:
    """Build the tokenizer that a file's metadata describes. An unknown kind is a `ModelError`."""
    settings = metadata.under("tokenizer.ggml.")
    is_sentencepiece = settings.choice("model", ("gpt2", "llama")) == "llama"
    tokens = settings.list_of(str, "tokens")
    kinds = settings.list_of(int, "token_type", len(tokens))
    settings.expect("remove_extra_whitespaces", False)
    settings.expect("precompiled_charsmap")
    tokenizer, adds_bos = _sentencepiece(settings, tokens, kinds) if is_sentencepiece else _byte_level(settings, tokens)

    strips = is_sentencepiece and architecture.special_tokens_strip
    added = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}  # whether each is special
    tokenizer.add_tokens(
        [
            AddedToken(
                token, special=added[TokenType(kind)], normalized=False, rstrip=strips and token not in _NEVER_STRIP
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in added
        ]
    )

    defaults = {"unknown": 0, "bos": 1, "eos": 2} if is_sentencepiece else {}
    roles = ("bos", "eos", "eot", "eom", "unknown", "padding")
    ids = {role: settings.size(f"{role}_token_id", defaults.get(role, len(tokens)), least=0) for role in roles}
    ids = {role: index for role, index in ids.items() if index < len(tokens)}
    before = ["bos"] * ("bos" in ids and settings.flag("add_bos_token", adds_bos))
    after = ["eos"] * ("eos" in ids and settings.flag("add_eos_token", False))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[{"id": role, "ids": [ids[role]], "tokens": [tokens[ids[role]]]} for role in before + after],
    )
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    stop_ids = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    stop_ids += [index for index, token in enumerate(tokens) if token in _ENDS_OF_TURN and kinds[index] in added]
    special_tokens = {name: tokens[ids[role]] for role, name in names.items() if role in ids}
    return TextFormat(
        tokenizer.to_str(), metadata.text("tokenizer.chat_template", "") or None, special_tokens, stop_ids
    )


def _byte_level(settings: Settings, tokens: Sequence[str]) -> tuple[Tokenizer, bool]:
    """A byte-level BPE, as in GPT-2, and whether it begins a text with a token unless the file says."""
    pre = PRE_TOKENIZERS[settings.choice("pre", PRE_TOKENIZERS)]
    settings.expect("add_space_prefix", False)
    vocabulary, merges = _vocabulary(tokens), []
    for merge in settings.list_of(str, "merges"):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise settings.error("merges", f"has {merge!r}, which does not join two tokens into a third")
        merges.append((left, right))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre.keeps_known_words))
    if pre.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer, pre.adds_bos


def _sentencepiece(settings: Settings, tokens: Sequence[str], kinds: Sequence[int]) -> tuple[Tokenizer, bool]:
    """SentencePiece's BPE with byte fallback, and that it begins a text with a token unless the file says."""
    scores = settings.list_of(float, "scores", len(tokens))
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == TokenType.UNKNOWN), None)
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, kinds, strict=True)
        if kind in (TokenType.NORMAL, TokenType.USER_DEFINED)
    }
    model = models.BPE(_vocabulary(tokens), _merges(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer, has_prefix = Tokenizer(model), settings.flag("add_space_prefix", True)
    encoding = [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding + [decoders.Strip(" ", 1, 0)] * has_prefix)
    return tokenizer, True


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Rank the merges of SentencePiece, which joins whichever neighbours make the piece with the highest score.

    Among equal scores it takes the leftmost pair. Runs of spaces all have one score, so the run on the left grows
    first, and ranking longer runs first does the same. Other ties come from converters that lost the scores, and keep
    the order of the vocabulary.
    """

    def rank(piece: str) -> tuple[float, bool, int]:
        is_blank = not piece.strip(_SPACE)
        return -scores[piece], is_blank, -len(piece) * is_blank

    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=rank)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _vocabulary(tokens: Sequence[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}
