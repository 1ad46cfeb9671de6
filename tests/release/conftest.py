import pytest

from .datasets import write_datasets

pytest.register_assert_rewrite(f"{__package__}.summaries")


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    """The datasets that cases name. No test may change them."""
    return write_datasets(tmp_path_factory.mktemp("release"))
