"""Imports point one way, as docs/architecture.md lays out."""

import ast
from pathlib import Path

import pytest

import tritwise

ROOT = Path(tritwise.__file__).parent
LAYERS = [  # a module may import its own layer and those before it
    "errors interrupts coded plan step machine progress timing",
    "formats scales quantizer",
    "backends",
    "arrays matrix replay ops torch_ops dispatch",
    "checkpoints",
    "models text",
    "runtime",
    "conformance",
    "export nn server",
    "cli ray",
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}
DEVICES = {"cpu", "cuda", "webgpu"}


def imports(path):
    """Each tritwise module that a file imports, as a list of names below the package."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1:] for name in names if name[0] == "tritwise" and name[1:2] != ["__version__"])


@pytest.mark.parametrize(
    "part", sorted({path.stem for path in ROOT.glob("[a-z]*") if path.name != "py.typed"})
)
def test_imports_point_one_way(part):
    for path in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]:
        own = path.relative_to(ROOT).parts
        for name in imports(path):
            assert RANK[name[0]] <= RANK[part], f"{path} imports {'.'.join(name)}"
            if part == "backends":
                assert name[0] != "formats", f"{path} knows a file format"
                assert not DEVICES.intersection(name[1:2]) - {own[1]}, f"{path} imports another back end"
            if part in ("models", "checkpoints", "text"):
                assert name[0] != "backends", f"{path} knows a back end"
