"""The phases of data.hip: which taps contribute to which of the result's pixels."""

from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter, mod

from finfarm.operations.conv.problem import Direction
from finfarm.solvers.base import ceil_div
from finfarm.solvers.conv.hopper.maps import Sizes, Window
from finfarm.solvers.conv.hopper.problem import HopperConv
from finfarm.solvers.conv.shape import comma_separated, in_3d, per_axis


@dataclass(frozen=True)
class Phases:
    """A phase is the result's pixels `spacing` apart. `taps` maps its first pixel to (tap number, source shift)."""

    window: Window
    spacing: Sizes
    taps: dict[Sizes, list[tuple[int, Sizes]]]
    writes_zeros: bool = False  # see the kernel's WRITE_ZEROS

    @staticmethod
    def of(p: HopperConv) -> "Phases":
        reaches = list(
            enumerate(product(*(range(0, f * d, d) for f, d in zip(p.filter, p.dilation, strict=True))))
        )
        if p.direction is Direction.FORWARD:
            return Phases(Window.forward(p), (1,) * p.dims, {(0,) * p.dims: reaches})
        # dx[stride · i + first] takes dy[i + shift] where first + pad − reach = stride · shift.
        found = {
            number: [
                divmod(reach - pad, stride) for reach, pad, stride in zip(at, p.pad, p.stride, strict=True)
            ]
            for number, at in reaches
        }
        shifts = [[-axes[axis][0] for axes in found.values()] for axis in range(p.dims)]
        lower = tuple(map(min, shifts))
        taps: dict[Sizes, list[tuple[int, Sizes]]] = {first: [] for first in product(*map(range, p.stride))}
        for number, axes in found.items():
            shift = tuple(-back - low for (back, _), low in zip(axes, lower, strict=True))
            taps[tuple(first for _, first in axes)].append((number, shift))
        pixel_grid = tuple(map(ceil_div, p.image, p.stride))
        reach = tuple(max(axis) - min(axis) for axis in shifts)
        window, origin = Window(p, p.out, pixel_grid, lower, (1,) * p.dims, reach), (0,) * p.dims
        even = (
            not p.dynamic
            and not any(map(mod, p.image, p.stride))
            and p.stride[-1] * p.dtype.size in (4, 8, 16)
            and p.stride[-1] > 1
        )
        if even and not p.x_last and len(taps[origin]) == len(reaches):
            return Phases(window, p.stride, {origin: taps[origin]}, writes_zeros=True)
        return Phases(window, p.stride, taps)

    @property
    def taps_can_share(self) -> bool:
        """Whether the taps of a filter's row read consecutive pixels, all within one panel of the first."""
        window = self.window
        dense = max(self.spacing) == window.step[-1] == 1
        return dense and 0 < window.reach[-1] <= 64 and not window.with_padded_rows().why_not()

    def with_shared_taps(self) -> "Phases":
        """For the kernel's ROW_TAPS."""
        taps = {first: sorted(own, key=itemgetter(1)) for first, own in self.taps.items()}
        return replace(self, window=self.window.with_padded_rows(), taps=taps)

    def macros(self) -> dict[str, int | str]:
        phases, taps = [], list[Sizes]()
        for first, own in self.taps.items():
            phases.append((len(taps), len(own), *in_3d(first, 0)[::-1]))
            taps += [(*in_3d(shift, 0)[::-1], number) for number, shift in own]
        return {
            "PHASE_TABLE": _table(phases),
            "TAP_TABLE": _table(taps),
            **per_axis(SPACING=(self.spacing, 1)),
        }


def _table(rows: list[Sizes]) -> str:
    return ", ".join(f"{{{comma_separated(*row)}}}" for row in rows)
