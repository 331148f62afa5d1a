"""A library kernel can be copied, with all that it refers to, into one file that uses only public names."""

import ast
import sys
from collections import Counter
from pathlib import Path

import pytest

import tilework.kernels
import tilework.language as tl

FOLDER = Path(tilework.kernels.__file__).parent
MODULES = {
    ".".join(["tilework.kernels", *path.relative_to(FOLDER).with_suffix("").parts]): ast.parse(path.read_text())
    for path in sorted(FOLDER.rglob("*.py"))
}
each_module = pytest.mark.parametrize("module", MODULES)


def defined_names(module: str) -> set[str]:
    names = set()
    for statement in MODULES[module].body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= {x.id for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)}
    return names


def with_dependencies(module: str) -> set[str]:
    imported = [x.module for x in MODULES[module].body if isinstance(x, ast.ImportFrom) and x.module in MODULES]
    return {module}.union(*map(with_dependencies, imported))


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def is_allowed(statement: ast.Import | ast.ImportFrom) -> bool:
    if isinstance(statement, ast.Import):
        return all(is_standard(x.name) or (x.name, x.asname) == ("tilework.language", "tl") for x in statement.names)
    if statement.level or any(x.asname for x in statement.names):
        return False
    names = {x.name for x in statement.names}
    if statement.module in MODULES:
        return names <= defined_names(statement.module)
    public = {"tilework.language": set(tl.__all__), "tilework.language.jit": {"jit"}}
    return is_standard(statement.module) or names <= public.get(statement.module, set())


@each_module
def test_imports_are_public_and_at_the_top_level(module):
    imports = [x for x in ast.walk(MODULES[module]) if isinstance(x, ast.Import | ast.ImportFrom)]
    assert [ast.unparse(x) for x in imports if not is_allowed(x) or x not in MODULES[module].body] == []


@each_module
def test_attributes_are_public(module):
    def is_private(node: ast.Attribute) -> bool:
        owner = ast.unparse(node.value)
        return node.attr.startswith("_") or (owner in ("tl", "tl.math") and node.attr not in tl.__all__)

    assert [ast.unparse(x) for x in ast.walk(MODULES[module]) if isinstance(x, ast.Attribute) and is_private(x)] == []


@each_module
def test_a_module_and_its_dependencies_define_each_name_once(module):
    counts = Counter(name for each in with_dependencies(module) for name in defined_names(each))
    assert [name for name, count in counts.items() if count > 1] == []
