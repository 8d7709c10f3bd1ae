"""The options of a generation, and the choice of a token from its logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, TypedDict

import numpy as np
from numpy.typing import NDArray

from sardonyx._errors import InputError, ModelError


class Options(TypedDict, total=False):
    """None, like an option that is left out, stands for the model's default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None


@dataclass(frozen=True)
class Sampling:
    DISTRIBUTION: ClassVar = ("temperature", "top_k", "top_p", "repetition_penalty")

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] = ()
    seed: int | None = None

    def __post_init__(self) -> None:
        def require(name: str, kind: type, expected: str, is_within: Any = lambda x: x >= 0) -> None:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, kind) and is_within(value)):
                raise InputError(f"{name} must be {expected}, got {value!r}.")

        for name in ("max_tokens", "top_k", "seed"):
            require(name, Integral, "a whole number that is not negative")
        require("temperature", Real, "a finite number that is not negative", lambda x: 0 <= x < math.inf)
        require("top_p", Real, "from 0 to 1", lambda x: 0 <= x <= 1)
        require("repetition_penalty", Real, "a finite number above 0", lambda x: 0 < x < math.inf)
        require(
            "stop",
            Sequence,
            "a string, or a list of strings, with none empty",
            lambda _: all(isinstance(text, str) and text for text in self.stop_strings),
        )

    def updated(self, options: Mapping[str, Any]) -> "Sampling":
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(f"the options are {', '.join(Options.__annotations__)}; got {min(unknown)!r}.")
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def choose(self, logits: NDArray[Any], earlier: Sequence[int], generator: np.random.Generator) -> int:
        """In transformers' order: the penalty, the temperature, top-k, and top-p of what that leaves."""
        if self.repetition_penalty != 1:
            logits, seen, penalty = logits.astype(np.float64), np.array(earlier), self.repetition_penalty
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        best = int(logits.argmax())  # The first NaN, if there is one.
        if not math.isfinite(logits[best]):
            raise ModelError(
                f"the logits hold {logits[best]}. If float16 overflows, pass precision='float32'."
            )
        if self.temperature == 0 or self.top_k == 1 or self.top_p == 0:
            return best

        tokens, count = None, int(self.top_k)  # An unsigned NumPy integer would wrap when negated.
        if 0 < count < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        scores = np.subtract(logits if tokens is None else logits[tokens], logits[best], dtype=np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((scores / self.temperature).astype(np.float32))
        if self.top_p < 1:
            falling = np.sort(weights)[::-1]
            mass = falling.cumsum(dtype=np.float64)
            weights *= weights >= falling[mass.searchsorted(self.top_p * mass[-1])]
        mass = weights.cumsum(dtype=np.float64)
        drawn = int(mass.searchsorted(generator.random() * mass[-1], side="right"))
        return drawn if tokens is None else int(tokens[drawn])
