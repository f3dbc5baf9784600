import pytest
import torch

from meshwright.strategies.kernels.dropout import keep_mask, step_key


def mask(shape, seed=0, step=1, site=0, rate=0.3, training=1, micro_batch=0, starts=None, whole=None):
    key, starts = torch.tensor(step_key(seed, step)), starts or [0] * len(shape)
    return keep_mask(key, torch.tensor(training), micro_batch, starts, site, shape, whole or shape, rate)


def test_a_block_equals_that_part_of_the_global_mask():
    block = mask((1, 2, 5), micro_batch=2, starts=[1, 3, 4], whole=(2, 6, 9))
    assert torch.equal(block, mask((8, 6, 9))[5:6, 3:5, 4:])


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_the_rate_holds_in_every_row_and_column(rate):
    kept = mask((1000, 1000), rate=rate).float()
    deviation = (rate * (1 - rate) / 1000) ** 0.5
    assert kept.mean().item() == pytest.approx(1 - rate, abs=4 * deviation / 1000**0.5)
    for dim in (0, 1):
        assert kept.mean(dim).std().item() == pytest.approx(deviation, rel=0.1)


def test_masks_are_uncorrelated():
    shape = (500, 500)
    base = mask(shape)
    far = mask(shape, starts=[2**32, 0], whole=(2**33, 500))
    for other in (mask(shape, seed=1), mask(shape, step=2), mask(shape, site=1), far, base.roll(1, 0), base.roll(1, 1)):
        assert abs(torch.corrcoef(torch.stack([base.flatten(), other.flatten()]).float())[0, 1]) < 0.008


def test_evaluation_keeps_everything():
    assert mask((300, 300), rate=0.9, training=0).all()
