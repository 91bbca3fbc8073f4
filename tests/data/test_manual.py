import re
from pathlib import Path


def test_the_snippets_of_the_manual_run():
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text("utf-8")
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["tokens"].shape == (12, 64)
