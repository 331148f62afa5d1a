"""`generate` and `chat`, on a small seeded model."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tilework as tw
from language_models import small_tokenizer, write_gguf
from runtime_checks import python
from tilework import llm

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model(small_gguf):
    return llm.load(small_gguf)


@pytest.fixture
def fed(monkeypatch):
    """The tokens of each feed."""
    calls, feed = [], llm.Sequence.feed
    monkeypatch.setattr(llm.Sequence, "feed", lambda self, ids: calls.append(ids) or feed(self, ids))
    return calls


@pytest.fixture
def says(monkeypatch):
    """Makes the model choose the tokens of a text."""

    def script(text):
        tokens = iter(small_tokenizer().encode(text).ids)
        monkeypatch.setattr("tilework.llm.sampling.Sampler.choose", lambda *_: next(tokens))

    return script


def test_greedy_text_follows_the_highest_logits(model):
    sequence, expected = model.sequence(), []
    for _ in range(12):
        expected.append(int(sequence.feed(expected[-1:] or model.encode("It's late")).argmax()))
    generation = model.generate("It's late", max_tokens=12)
    assert "".join(generation) == small_tokenizer().decode(expected) == model.decode(np.array(expected))
    assert (generation.tokens, generation.finish_reason) == (expected, "max_tokens")


def test_a_seed_gives_the_same_text_from_any_thread(model):
    def text(seed):
        return "".join(model.generate("Once", 20, temperature=1, top_k=50, repetition_penalty=1.1, seed=seed))

    alone = [text(1), text(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(text, [1, 2] * 3)) == alone * 3
    assert alone[0] != alone[1]


@pytest.mark.parametrize(
    ("script", "options", "expected", "reason"),
    [
        ("a🦙b<|im_end|>c", {}, ["a", "🦙", "b"], "end"),
        ("a<|im_start|>b<|endoftext|>", {}, ["a", "b"], "end"),
        ("abxaby", {"stop": "aby"}, ["abx"], "stop"),
        ("xab<|im_end|>", {"stop": ["aby", "z"]}, ["x", "ab"], "end"),
        ("a🦙", {"max_tokens": 2}, ["a", "\N{REPLACEMENT CHARACTER}"], "max_tokens"),
        ("a", {"max_tokens": 0}, [], "max_tokens"),
    ],
)
def test_where_a_text_ends(model, says, script, options, expected, reason):
    says(script)
    generation = model.chat(HELLO, **options)
    assert (list(generation), list(generation), generation.finish_reason) == (expected, [], reason)


def test_a_chat_feeds_only_what_is_new(model, fed, says):
    says("Hi<|im_end|>Bye<|im_end|>")
    more = [{"role": "assistant", "content": "".join(model.chat("Hello"))}, {"role": "user", "content": "Go"}]
    assert fed[0] == model.encode("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    fed.clear()
    assert "".join(model.chat(HELLO + more)) == "Bye"
    assert fed[0] == model.encode("<|im_end|>\n<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n")


def test_reuse_changes_no_text(small_gguf, model, fed):
    prompts = [[5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9], [5], [4, 6]]
    expected = ["".join(llm.load(small_gguf).generate(each, 6)) for each in prompts]
    for prompt, text, new in zip(prompts, expected, [[5, 6, 7, 8], [8], [9], [5], [4, 6]], strict=True):
        fed.clear()
        assert ("".join(model.generate(prompt, 6)), fed[0]) == (text, new)


def test_a_text_that_is_dropped_leaves_its_prefix(model, fed):
    next(model.generate([5, 6, 7]))
    fed.clear()
    next(model.generate([5, 6, 8]))
    assert fed[0] == [8]


def test_two_texts_may_be_read_in_turn(model):
    alone = [list(model.generate(each, 9)) for each in ("one", "two")]
    together = zip(model.generate("one", 9), model.generate("two", 9), strict=False)
    assert list(together) == list(zip(*alone, strict=False))


def test_an_interrupted_prompt_leaves_the_model_usable(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    expected = "".join(model.generate([5, 9, 9], 5))
    list(model.generate([5, 6, 7], 5))
    with monkeypatch.context() as patch:
        patch.setattr(llm.Sequence, "feed", interrupt)
        with pytest.raises(KeyboardInterrupt):
            next(model.generate([5, 9, 9]))
    assert "".join(model.generate([5, 9, 9], 5)) == expected


def test_a_full_context_is_an_error_after_the_text_that_fits(small_gguf, says):
    model, pieces = llm.load(small_gguf, context=4), []
    with pytest.raises(tw.InputError, match="the prompt has 5 tokens, but the context holds 4"):
        model.generate([5] * 5)
    says("123456")
    with pytest.raises(tw.InputError, match="the context is full"):
        pieces.extend(model.generate([5, 6], stop="34"))
    assert (pieces, list(model.generate([5], 1))) == (["1", "2", "3"], ["4"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(""), "the prompt is empty"),
        (lambda model: model.generate([320]), "320 is not between 0 and 319"),
        (lambda model: model.generate("a", max_tokens=-1), "max_tokens must"),
        (lambda model: model.generate("a", stop=[""]), "stop must"),
        (lambda model: model.decode([-1]), "-1 is not between"),
        (lambda model: model.encode(b"a"), "must be a str"),
        (lambda model: model.encode("a\udc80"), "lone surrogate at 1"),
        (lambda model: model.chat([]), "messages must"),
        (lambda model: model.chat(HELLO[0]), "messages must"),
        (lambda model: model.chat([{"role": "user", "text": "a"}]), 'no "content"'),
    ],
)
def test_a_wrong_argument_is_refused_at_the_call(model, call, message):
    with pytest.raises(tw.InputError, match=message):
        call(model)


def test_an_unknown_tokenizer_is_refused_only_when_text_is_needed(tmp_path):
    model = llm.load(write_gguf(tmp_path / "a.gguf", matrix_type="Q8_0", metadata={"tokenizer.ggml.pre": "novel"}))
    assert model.feed([model.sequence()], [1]).shape == (1, model.vocabulary_size)
    with pytest.raises(tw.ModelError, match="pre = 'novel' is not supported"):
        model.encode("a")


def test_a_tokenizer_that_has_left_the_cache_is_read_only_from_the_same_file(small_gguf, tmp_path, monkeypatch):
    path = Path(shutil.copy(small_gguf, tmp_path))
    model = llm.load(path)
    monkeypatch.setattr("tilework.runtime.cache.load", lambda _: None)
    write_gguf(path)
    with pytest.raises(tw.ModelError, match="has changed since it was loaded"):
        model.encode("a")
    path.unlink()
    with pytest.raises(tw.ModelError, match="cannot read the model's tokenizer"):
        model.encode("a")
    shutil.copy(small_gguf, path)
    assert model.encode("a") == small_tokenizer().encode("a").ids


def test_a_warm_start_parses_nothing_and_builds_the_tokenizer_at_first_use(small_gguf, model):
    script = f"""import sys
from tilework import llm
model = llm.load({str(small_gguf)!r})
model.sequence().feed([1])
unwanted = {{"gguf", "huggingface_hub", "ml_dtypes", "onnx", "torch", "tilework.compiler"}}
assert not (found := {{"tokenizers", "jinja2", *unwanted}} & sys.modules.keys()), found
print(ascii("".join(model.chat("Hello", 8))))
assert not (found := unwanted & sys.modules.keys()), found"""
    assert python("-c", script).stdout == ascii("".join(model.chat(HELLO, 8))) + "\n"
