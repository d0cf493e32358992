"""The recorder as one file: its own modules, end to end."""

import ast
from importlib.util import find_spec
from pathlib import Path

from calib.version import __version__

HEADER = f'''#!/usr/bin/env python3
"""The recorder of calib {__version__} (MIT licence). It needs only Python 3.10 and PyTorch 2.4, or later ones.

    python THIS_FILE --out measured/ --minutes 20
    torchrun --standalone --nproc-per-node gpu THIS_FILE --out measured/
"""
'''


def recorder_source() -> str:
    """The script and all of calib that it imports, each module after those that it needs. They share a namespace."""
    sources: dict[str, str] = {}
    _add("calib.measure.script", sources)
    return HEADER + "".join(f"\n\n# ---- {name} ----\n\n{source}" for name, source in sources.items())


def _add(name: str, sources: dict[str, str]) -> None:
    spec = find_spec(name)
    assert spec
    assert spec.origin
    text = Path(spec.origin).read_text(encoding="utf-8")
    imported_at: set[int] = set()
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("calib."):
            imported_at.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
            if node.module not in sources:
                _add(node.module, sources)
    sources[name] = "".join(line for at, line in enumerate(text.splitlines(keepends=True), 1) if at not in imported_at)
