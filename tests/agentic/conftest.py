from functools import cache
from itertools import count

import pytest
from tiny import make_config, make_model

import roll


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @cache
    def build(family, **settings):
        return make_model(tmp_path_factory.mktemp(family), family, **settings)

    return build


@pytest.fixture(scope="session")
def llama(model_of):
    return model_of("llama")


@pytest.fixture
def train(llama, tmp_path):
    """Runs a tiny training in this process and returns its folder."""
    numbers = count()

    def run(env=None, model_dir=llama, **sections):
        folder = str(tmp_path / f"run{next(numbers)}")
        return roll.train(make_config(model_dir, env, output_dir=folder, **sections))

    return run
