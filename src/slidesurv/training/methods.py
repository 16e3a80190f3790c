"""The models that can be trained, each with the settings that inner folds choose among."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import nn

from slidesurv.errors import InputError
from slidesurv.models.abmil import ABMIL
from slidesurv.models.avgpool import AvgPool
from slidesurv.models.deepattnmisl import DeepAttnMISL
from slidesurv.models.mhattnsurv import MHAttnSurv
from slidesurv.models.mhattnsurv_stacked import StackedMHAttnSurv
from slidesurv.models.patchgcn import HOPS, PatchGCN
from slidesurv.settings import Settings


@dataclass(frozen=True)
class Candidate:
    """One way to train a model. Each field is a setting of the same name, which overrides it."""

    dropout: float
    train_patches: int
    learning_rate: float
    weight_decay: float
    steps: int


@dataclass(frozen=True)
class Method:
    name: str
    #: Makes a module from ``[bags, patches, width]`` to ``[bags]``, given width and dropout rate.
    build: Callable[[int, float, Settings], nn.Module]
    defaults: tuple[Candidate, ...]
    #: The time that a patch takes in training, roughly, for the progress bar.
    cost: float = 1.0
    #: For a graph model, how many edges away one patch can feel another.
    hops: int = 0
    #: Joins models and their seeds into one module that trains them faster.
    stack: Callable[..., nn.Module] | None = None

    def candidates(self, settings: Settings, steps_per_epoch: float) -> tuple[Candidate, ...]:
        """The defaults under the user's settings. Each rate given borrows the nearest default."""
        given = settings.model_dump(
            include={"train_patches", "learning_rate", "weight_decay", "steps"}, exclude_none=True
        )
        if settings.epochs:
            given.setdefault("steps", max(1, round(settings.epochs * steps_per_epoch)))
        starts = [self._nearest(rate) for rate in sorted(settings.dropout)] or self.defaults
        return tuple(dict.fromkeys(replace(start, **given) for start in starts))

    def _nearest(self, rate: float) -> Candidate:
        return replace(min(self.defaults, key=lambda c: abs(c.dropout - rate)), dropout=rate)


def _mhattnsurv(width: int, dropout: float, settings: Settings) -> nn.Module:
    return MHAttnSurv(
        width,
        settings.heads,
        dropout=dropout,
        key_dropout=settings.key_dropout,
        key_init=settings.key_init,
        query_init=settings.query_init,
        risk_init=settings.risk_init,
    )


def _baseline(model: Callable[..., nn.Module]) -> Callable[[int, float, Settings], nn.Module]:
    return lambda width, dropout, settings: model(
        width, dropout=dropout, risk_init=settings.risk_init
    )


_TWO = (Candidate(0.0, 64, 1e-3, 0.0, 200), Candidate(0.8, 16, 5e-4, 0.0, 300))
METHODS = {
    method.name: method
    for method in (
        Method("mhattnsurv", _mhattnsurv, _TWO, stack=StackedMHAttnSurv),
        Method("avgpool", _baseline(AvgPool), _TWO),
        Method("deepattnmisl", _baseline(DeepAttnMISL), _TWO),
        Method("patchgcn", _baseline(PatchGCN), _TWO, hops=HOPS),
        Method("abmil", _baseline(ABMIL), _TWO),
    )
}


def methods_named(names: Sequence[str]) -> tuple[Method, ...]:
    wanted = [name.lower() for name in names]
    if wanted == ["all"]:
        return tuple(METHODS.values())
    if not wanted or not set(wanted) <= set(METHODS):
        raise InputError(
            f"--models {','.join(names)}: choose among {', '.join(METHODS)}, or say all."
        )
    return tuple(METHODS[name] for name in dict.fromkeys(wanted))
