"""The models that can be trained, each with the settings that inner folds choose among."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

from torch import nn

from slidesurv.errors import InputError
from slidesurv.models.abmil import ABMIL
from slidesurv.models.avgpool import AvgPool
from slidesurv.models.deepattnmisl import DeepAttnMISL
from slidesurv.models.mhattnsurv import MHAttnSurv
from slidesurv.models.mhattnsurv_stacked import StackedMHAttnSurv
from slidesurv.models.patchgcn import HOPS, PatchGCN
from slidesurv.settings import Settings

_FEWEST_EPOCHS, _MOST_EPOCHS = 8, 80
_FEWEST_STEPS = 100


@dataclass(frozen=True)
class Candidate:
    """One way to train a model. Each field is a setting of the same name, which overrides it."""

    dropout: float
    batch_patients: int
    train_patches: int
    steps: int
    learning_rate: float
    weight_decay: float = 0.5
    time_noise: float = 0.1
    bag_noise: float = 0.5

    def steps_in(self, epochs: int, patients: float) -> int:
        return round(epochs * max(1.0, patients / self.batch_patients))


@dataclass(frozen=True)
class CohortSize:
    """What the defaults adapt to. None of it depends on an outcome."""

    width: int
    median_patches: int
    #: In the mean inner model's training set.
    patients: float

    def fit(self, default: Candidate, width_power: float) -> Candidate:
        """Spend no more than small bags and few patients can use, and more on many patients."""
        epoch = self.patients / default.batch_patients
        fewest, most = _FEWEST_EPOCHS * epoch, max(_MOST_EPOCHS * epoch, _FEWEST_STEPS)
        # Adam moves every weight by about the rate, so a sum of more of them moves further.
        rate = default.learning_rate * (128 / max(self.width, 32)) ** width_power
        return replace(
            default,
            train_patches=min(default.train_patches, self.median_patches),
            steps=round(min(max(default.steps, fewest), most)),
            learning_rate=float(f"{rate:.2g}"),
        )


@dataclass(frozen=True)
class Method:
    name: str
    #: Makes a module from ``[bags, patches, width]`` to ``[bags]``, given width and dropout rate.
    build: Callable[[int, float, Settings], nn.Module]
    defaults: tuple[Candidate, ...]
    #: The defaults' learning rates are for 128 features, and fall with this power of the width.
    width_power: float = 0.5
    #: The time that a patch takes in training, roughly, for the progress bar.
    cost: float = 1.0
    #: For a graph model, how many edges away one patch can feel another.
    hops: int = 0
    #: Joins models and their seeds into one module that trains them faster.
    stack: Callable[..., nn.Module] | None = None

    def candidates(self, settings: Settings, size: CohortSize) -> tuple[Candidate, ...]:
        """The defaults under the user's settings. Each rate given borrows the nearest default."""
        names = {field.name for field in fields(Candidate)} - {"dropout"}
        given = settings.model_dump(include=names, exclude_none=True)
        starts = [self._nearest(rate) for rate in sorted(settings.dropout)] or self.defaults
        chosen = [replace(size.fit(start, self.width_power), **given) for start in starts]
        if settings.epochs and not settings.steps:
            chosen = [replace(c, steps=c.steps_in(settings.epochs, size.patients)) for c in chosen]
        return tuple(dict.fromkeys(chosen))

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


def _two_rates(batch: int, patches: int, steps: int, rate: float) -> tuple[Candidate, ...]:
    return tuple(Candidate(dropout, batch, patches, steps, rate) for dropout in (0.0, 0.5))


METHODS = {
    method.name: method
    for method in (
        Method(
            "mhattnsurv", _mhattnsurv, _two_rates(16, 128, 300, 5e-3), 1, stack=StackedMHAttnSurv
        ),
        Method("avgpool", _baseline(AvgPool), _two_rates(16, 128, 300, 5e-3), 1, cost=0.15),
        Method("deepattnmisl", _baseline(DeepAttnMISL), _two_rates(16, 128, 300, 2e-3), cost=0.6),
        Method("patchgcn", _baseline(PatchGCN), _two_rates(16, 48, 100, 1e-3), cost=30, hops=HOPS),
        Method("abmil", _baseline(ABMIL), _two_rates(16, 48, 200, 1e-3), cost=7),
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
