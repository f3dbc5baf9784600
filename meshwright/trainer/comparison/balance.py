"""The reference's own `loss.balance`, from watching the plain model run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = (F.linear, torch.matmul, torch.mm, torch.addmm, Tensor.matmul, Tensor.__matmul__)


class Routing(TorchFunctionMode):
    """A mixture's router is the last product before it that has one output for each expert."""

    def __init__(self) -> None:
        super().__init__()
        self._latest: dict[int, Tensor] = {}  # by width
        self._mixtures: list[tuple[Tensor, Tensor]] = []  # the router's logits, and the choices

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _PRODUCTS and result.dim():
            self._latest[result.shape[-1]] = result
        return result

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as hooks, self:
            for module in (module for module in model.modules() if hasattr(module, "_apply_gate")):
                hooks.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
            yield

    def balance(self, samples: int) -> Tensor:
        terms = []
        for logits, choices in self._mixtures:
            experts = logits.shape[-1]
            probabilities = logits.double().softmax(-1).reshape(samples, -1, experts).mean(1)
            shares = F.one_hot(choices.reshape(samples, -1), experts).double().mean(1)
            terms.append(experts * (shares * probabilities).sum(-1).mean())
        return torch.stack(terms).mean()

    def _note(self, module: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        choices = next(x for x in (*args, *kwargs.values()) if not x.is_floating_point())
        self._mixtures.append((self._latest[len(module.down_proj)], choices))
