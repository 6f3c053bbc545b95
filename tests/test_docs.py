"""The manual's examples run, and its links lead somewhere."""

import re

import pytest

from benchmarks.model_files import model_file
from tests.runtime.published import smollm_folder
from tests.support.devices import backend_or_skip
from tests.support.docs import PAGES, run_examples

OWN_TESTS = {"serving.md", "training.md", "cuda.md"}  # these need more, so tests/server, nn and cuda run them
WITH_EXAMPLES = [page for page in PAGES if "```python" in page.read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", [p for p in WITH_EXAMPLES if p.name not in OWN_TESTS], ids=lambda p: p.name)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name == "webgpu.md":
        backend_or_skip("webgpu")
    monkeypatch.chdir(tmp_path)
    chats = ".chat(" in page.read_text(encoding="utf-8")  # which needs a template
    tiny = str(smollm_folder() if chats else model_file(tmp_path, "tiny", "q1_0"))
    assert run_examples(page, {r'(?<=load\()"bonsai[^"]*"': f"{tiny!r}, context=96"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{page.name} links to {path}#{anchor}"
