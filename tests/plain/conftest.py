import json

import pytest


@pytest.fixture
def save(tmp_path):
    """Writes rows as JSON Lines, or text or bytes as they are."""

    def write(content, name="t"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write
