"""The manual's Python examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page: Path, replacements: dict[str, str], only: str = "") -> int:
    """Run a page's blocks that match `only`, in order and in one namespace, and count them."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    names = {"__name__": "__main__"}
    chosen = [block for block in blocks if re.search(only, block, re.S)]
    for block in chosen:
        for pattern, replacement in replacements.items():
            block = re.sub(pattern, lambda _, text=replacement: text, block)
        exec(compile(block, str(page), "exec"), names)
    return len(chosen)
