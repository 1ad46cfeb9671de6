import pytest

from tests.helpers import write_dataset


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    """18 images, which leave the last batch of 4 short. Tests must not change them."""
    return write_dataset(tmp_path_factory.mktemp("data"), 18)
