"""The comparison of sampler and trainer log-probabilities."""

import numpy as np
import pytest

from ttme.training.logprob_gap import SamplerMismatchError, verify_gap


@pytest.mark.parametrize(
    ("drift", "applied_share", "initial_gap", "is_rejected"),
    [(0.0, 0, None, False), (0.0, 0, 0.02, False), (0.3, 1, 0.02, False), (0.3, 0, 0.02, True), (2, 0.6, None, True)],
)
def test_gap_check_distinguishes_rounding_error_from_missing_adapter(drift, applied_share, initial_gap, is_rejected):
    change, *errors = np.random.default_rng(0).normal(size=(4, 2000))
    values = (applied_share * drift * change, drift * change, 0)
    sampled, trained, reference = (value + 0.018 * error for value, error in zip(values, errors, strict=True))
    if is_rejected:
        with pytest.raises(SamplerMismatchError):
            verify_gap(sampled, trained, reference, initial_gap)
    else:
        assert verify_gap(sampled, trained, reference, initial_gap) == pytest.approx(0.02, rel=0.1)
