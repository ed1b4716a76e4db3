import pytest


def mostly_exhaustive(values, but):
    """Parameters of which `make test` takes only those named."""
    return [x if x in but else pytest.param(x, marks=pytest.mark.exhaustive) for x in values]
