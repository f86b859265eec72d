"""A linear recurrence over time, in a number of operations that grows with its logarithm."""

import torch
from torch import Tensor

from .tensors import check_same_shape


def linear_scan(factors: Tensor, terms: Tensor) -> Tensor:
    """x[t] = factors[t] * x[t - 1] + terms[t], from 0, where time is axis 1.

    Each round doubles the span that a step has summed (Hillis and Steele, 1986).
    """
    check_same_shape(factors=factors, terms=terms)
    span = 1
    while span < terms.shape[1]:
        later = factors[:, span:]
        terms = torch.cat((terms[:, :span], terms[:, span:].addcmul(later, terms[:, :-span])), 1)
        factors = torch.cat((factors[:, :span], later * factors[:, :-span]), 1)
        span *= 2
    return terms
