import pytest

from curiobench.bench.plugins.import_graph import Source, list_imports


@pytest.mark.parametrize(
    ("path", "statement", "expected"),
    [
        ("a/b.py", "from . import c", {"a.c"}),
        ("a/b.py", "from .c import d", {"a.c", "a.c.d"}),
        ("a/b.py", "from c import d", {"c", "c.d"}),
        ("a/b.py", "from .. import c", set()),  # beyond the top-level package
        ("a/b/__init__.py", "from . import c", {"a.b.c"}),
        ("a/b/__init__.py", "from .. import c", {"a.c"}),
    ],
)
def test_relative_imports_are_resolved(path, statement, expected):
    assert list_imports(Source("a.b", path, statement)) == {"a", "a.b", *expected}
