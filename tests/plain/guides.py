"""The Python code that the manual gives."""

import re
import textwrap
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def run_code_of(page):
    """Runs the page's one block of Python, and returns the names that the code defines."""
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    names = {}
    exec(textwrap.dedent(code), names)
    return names
