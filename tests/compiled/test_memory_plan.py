import itertools

from hypothesis import given
from hypothesis import strategies as st

from fault_cases import build, floats
from tilework.api.compile import compile_model
from tilework.compiler.expressions import Storage
from tilework.compiler.memory_plan import ALIGNMENT, plan_memory
from tilework.core import symbolic
from tilework.runtime.size_program import SizeProgram, evaluator

SIZES = st.tuples(st.integers(0, 50), st.integers(0, 5000))
USES = st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=20)


@given(st.lists(SIZES, min_size=10, max_size=10), USES, st.integers(0, 1000))
def test_temporaries_that_live_together_never_overlap(sizes, uses, n):
    storages = [Storage("temporary", factor * symbolic.symbol("n") + rest) for factor, rest in sizes]
    touched, size_program = [[storages[at] for at in step] for step in uses], SizeProgram(["n"])
    offsets, total = plan_memory(touched).offsets(size_program)
    numbers = evaluator(size_program.instructions)([n])
    spans = {x: (numbers[at], numbers[at] + symbolic.evaluate(x.size, {"n": n})) for x, at in offsets.items()}
    lives = {x: [at for at, step in enumerate(touched) if x in step] for x in spans}
    assert set(spans) == set(itertools.chain(*touched))
    assert all(start % ALIGNMENT == 0 and end <= numbers[total] for start, end in spans.values())
    for a, b in itertools.combinations(spans, 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


def test_a_long_chain_needs_two_tensors_of_memory():
    body = " ".join(f"t{at + 1} = Softmax(t{at})" for at in range(20))
    model, x = compile_model(build(f"(float[n,256] t0) => (float[n,256] t20) {{ {body} }}")), floats(100, 256)
    model.run({"t0": x})
    assert 2 * x.nbytes <= model.arena_bytes < 2.1 * x.nbytes
