"""A folder to quantise into."""

import pytest

from tests.cli.quantize.tools import Tools


@pytest.fixture
def tools(shoal, tmp_path):
    return Tools(shoal, tmp_path)
