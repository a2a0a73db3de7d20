"""The one measure of how far a result is from PyTorch's."""

from math import inf, nan

import pytest
import torch

from fusedact.policy.comparison import difference, relative_error


def test_it_gives_the_worst_element_and_the_norm_beside_what_was_expected():
    error = difference(torch.tensor([9.0, -4.0]), torch.tensor([6.0, -8.0]))
    assert error == (4, 5, 8, 10)
    assert (error.relative_element, error.relative_norm) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("got", "expected", "error"),
    [
        (nan, nan, 0),
        (inf, inf, 0),
        (inf, -inf, inf),
        (nan, inf, inf),
        (nan, 1.0, inf),
        (1.0, nan, inf),
        (1.0, inf, inf),
    ],
)
def test_a_value_that_is_not_finite_equals_only_itself(got, expected, error):
    found = difference(torch.tensor([got, 2.0]), torch.tensor([expected, 2.0]))
    assert (found.element, found.norm, found.expected_element) == (error, error, 2)


def test_other_shapes_empty_tensors_and_other_dtypes():
    assert difference(torch.zeros(2, 1), torch.zeros(2)).relative_norm == inf
    assert difference(torch.zeros(0), torch.zeros(0)).relative_element == 0
    assert difference(torch.tensor([True]), torch.tensor([False])).element == 1
    assert difference(torch.tensor([2**40 + 1]), torch.tensor([2**40])).element == 1
    assert difference(torch.tensor([3 + 4j]), torch.tensor([0j])).element == 5


def test_ignored_elements_and_the_relative_slack():
    got, expected = torch.tensor([nan, 110.0, 3.0]), torch.tensor([1000.0, 100.0, 1.0])
    error = difference(got, expected, ignore=got.isnan(), rtol=0.25)
    assert (error.element, error.expected_element) == (1.75, 100)


def test_the_relative_error_is_the_worst_tensors_inside_the_domain():
    expected = [torch.tensor([nan, 2.0]), torch.tensor([4.0])]
    assert relative_error([torch.tensor([inf, 2.0]), torch.tensor([5.0])], expected) == 0.25
    assert relative_error([torch.tensor([0.0, 2.0]), torch.tensor([4.0])], expected) == inf
