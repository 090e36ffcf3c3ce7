"""Batch norm and group norm as one computation, which is all that their kernels know of."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

from finfarm.core import DType, Target
from finfarm.core.operation import P
from finfarm.core.plan import Argument, Buffer, Scalar, Setting
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.operations.epilogue import Activation, Epilogue
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.solvers.base import Solver
from finfarm.solvers.sizes import Macros, Size


@dataclass(frozen=True)
class Norm:
    """x is [images][rows][channels][plane], and each `group` channels of an image have one mean.

    Batch norm is one image with groups of one channel. `names` are the problem's tensors and scalars.
    A plane is 1 unless the norm is `planar`. Those sizes that depend on the batch or the image are marked as `Size`.
    """

    group_norm: bool
    phase: Phase
    dtype: DType
    images: int
    rows: int
    channels: int
    plane: int
    group: int
    saved: bool
    epilogue: Epilogue
    names: frozenset[str]
    planar: bool
    dynamic: bool

    @property
    def prefix(self) -> str:
        """Of its kernels' names."""
        return "finfarm_groupnorm" if self.group_norm else "finfarm_batchnorm"

    @property
    def size(self) -> int:
        return self.images * self.rows * self.channels * self.plane

    @property
    def count(self) -> int:
        """How many values go into one mean."""
        return self.rows * self.group * self.plane

    @property
    def backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def through_activation(self) -> bool:
        return self.backward and bool(self.epilogue.activation)

    @property
    def three_passes(self) -> bool:
        """The first pass needs the activation's input, and so the statistics, which were not saved."""
        return self.through_activation and not self.saved

    @property
    def has_terms(self) -> bool:
        """Whether dscale and dbias are sums over the images, which a kernel of their own adds up."""
        return self.group_norm and "dscale" in self.names

    @property
    def early_dz(self) -> bool:
        """See EARLY_DZ in passes.h."""
        exact = self.epilogue.activation in (Activation.RELU, Activation.RELU6)
        return self.backward and self.epilogue.add and exact

    @property
    def sums(self) -> int:
        """How many the first pass adds up for each channel."""
        return 4 if self.backward and not self.saved else 2

    @property
    def coefficients(self) -> int:
        return 4 if self.backward else 2

    @property
    def streams(self) -> int:
        """The tensors that both passes read: x, and dy."""
        return 2 if self.backward else 1

    @property
    def reads(self) -> int:
        """The most tensors that one pass reads."""
        return self.streams + ("residual" in self.names)

    @property
    def transfers(self) -> int:
        """How many whole tensors both passes read and write, if nothing stays on chip."""
        residuals = ("residual" in self.names) * (2 if self.backward and not self.early_dz else 1)
        return 2 * self.streams + 1 + residuals + ("dresidual" in self.names)

    @property
    def macros(self) -> Macros:
        return {
            **{phase.name: self.phase is phase for phase in Phase},
            **self.epilogue.macros,
            "GROUP_NORM": self.group_norm,
            "ELEMENT": self.dtype.ctype,
            "IMAGES": self.images,
            "ROWS": self.rows,
            "CHANNELS": self.channels,
            "PLANE": self.plane,
            "GROUP": self.group,
            "SAVED": self.saved,
            "RUNNING": self.phase is Phase.TRAINING and "running_mean" in self.names,
            "AFFINE": "scale" in self.names,
            "ADD": self.epilogue.add,
            "ACTIVATED": bool(self.epilogue.activation),
            "EARLY_DZ": self.early_dz,
        }

    def operands(self, elsewhere: Mapping[str, Buffer] | None = None) -> tuple[Argument, ...]:
        """The OPERANDS of formulas.h. `elsewhere` has buffers for tensors that the problem lacks."""
        tensors = (
            *("x", "dy", "residual", "dx" if self.backward else "y", "dresidual", "scale", "bias"),
            *("saved_mean", "saved_inv_std", "running_mean", "running_var", "dscale", "dbias"),
        )
        return (
            *(
                Buffer(name) if name in self.names else (elsewhere or {}).get(name, Buffer(None))
                for name in tensors
            ),
            *(
                Setting(name) if name in self.names else Scalar("float", 0.0)
                for name in ("epsilon", "momentum", "negative_slope")
            ),
        )


class NormSolver(Solver[P]):
    supports = frozenset({"epilogue"})
    inference = False  # True: it takes only inference. False: it takes every other phase

    @abstractmethod
    def view(self, problem: P) -> Norm: ...

    def why_not(self, problem: P, target: Target) -> str | None:
        norm = self.view(problem)
        if (norm.phase is Phase.INFERENCE) != self.inference:
            return "it computes no statistics" if self.inference else "inference has no statistics to compute"
        if self.dynamic and isinstance(problem, BatchNorm) and not problem.spatial:
            return "its dynamic form takes one mean a channel, not one an activation"
        if self.dynamic and norm.size >= 2**31:
            return "its dynamic form has 32-bit offsets"
        if norm.images * (norm.channels // norm.group) >= 2**31:
            return "it has more means than a grid has blocks"
        return None


class BatchNormSolver(NormSolver[BatchNorm]):
    kind = BatchNorm

    def view(self, p: BatchNorm) -> Norm:
        planar = not p.channels_last if self.dynamic else p.plane > 1
        rows, plane = (p.n, Size(p.plane)) if planar else (p.rows, 1)
        sizes = (1, Size(rows), p.features, plane, 1)
        return Norm(False, p.phase, p.dtype, *sizes, p.saved, p.epilogue, _names(p), planar, self.dynamic)


class GroupNormSolver(NormSolver[GroupNorm]):
    kind = GroupNorm

    def view(self, p: GroupNorm) -> Norm:
        phase = Phase.BACKWARD if p.backward else Phase.TRAINING
        planar = not p.channels_last and (self.dynamic or p.pixels > 1)
        rows, plane = (1, Size(p.pixels)) if planar else (Size(p.pixels), 1)
        sizes = (Size(p.n), rows, p.c, plane, p.group_size)
        return Norm(True, phase, p.dtype, *sizes, True, p.epilogue, _names(p), planar, self.dynamic)


def _names(problem: BatchNorm | GroupNorm) -> frozenset[str]:
    return frozenset([*(tensor.name for tensor in problem.tensors), *problem.scalars])
