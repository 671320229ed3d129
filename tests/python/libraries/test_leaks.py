"""The corpus of `tests/leaks`, on real PyTorch and its libraries. Each answer is judged by applying its remedy."""

import sys

import pytest
from world import ROOT

sys.path.append(str(ROOT / "tests/leaks"))
import judge

CORPUS = judge.corpus("cpu")


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    return judge.answers("cpu", tmp_path_factory.mktemp("leaks"))


@pytest.mark.parametrize("name", CORPUS)
def test_the_first_row_is_what_the_remedy_frees(name, answer):
    judge.check(CORPUS[name], answer(name))
