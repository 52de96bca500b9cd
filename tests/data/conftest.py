import itertools

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves text or bytes in a new file, and returns its path."""
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / (name or f"file{next(numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
