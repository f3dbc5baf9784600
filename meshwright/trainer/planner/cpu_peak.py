"""The most arithmetic that a core does in a second."""

import time

import torch
from torch import Tensor

from meshwright.strategies import torch_private
from meshwright.trainer.launch.host import using_threads

_SIZE, _TRIES = 768, 4


def core_peak(itemsize: int) -> float:
    """FLOPs a second of a square product, for operands of this size. It takes about a tenth of a second.

    torch's BLAS and its oneDNN are both timed, as the first has half of the second's speed on AMD's processors.
    """
    has_own_rate = itemsize == 2 and torch_private.cpu_has_bf16_products()
    with using_threads(1):
        square = torch.ones(_SIZE, _SIZE, dtype=torch.bfloat16 if has_own_rate else torch.float32)
        forms = [square, square.to_mkldnn()] if torch.backends.mkldnn.is_available() else [square]
        seconds = min(_product_seconds(form) for form in forms for _ in range(_TRIES))
    return 2 * _SIZE**3 / max(seconds, 1e-6)


def _product_seconds(square: Tensor) -> float:
    started = time.thread_time()  # so that other work on the machine does not count
    torch.nn.functional.linear(square, square)
    return time.thread_time() - started
