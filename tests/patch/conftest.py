import threading

import pytest
import torch
import torch.nn.functional as F
from patching import routed
from torch import distributions


def replaceable_parts():
    modes = torch.overrides._get_current_function_mode_stack()
    return threading.Thread.start, distributions.Beta.rsample, F.normalize, modes


@pytest.fixture(autouse=True)
def _leaves_no_trace():
    before = replaceable_parts()
    yield
    assert (before, routed()) == (replaceable_parts(), [])
