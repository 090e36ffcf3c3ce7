"""What the Hopper solvers share: tiles of 64 × 64 panels, and the tensor maps that fetch them."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from itertools import accumulate, product
from math import gcd, prod
from operator import mul

from finfarm.backends.plan import Buffer, Build, Launch, TensorMap
from finfarm.problems import Conv, DType, Target, Tensor
from finfarm.solvers.base import Params, ceil_div
from finfarm.solvers.conv.layout import MAX_PIXELS, Packed, Staging
from finfarm.solvers.conv.patchify import rows_as_channels
from finfarm.solvers.conv.shape import in_3d, is_pointwise

PANEL = 8192
MAX_STAGES = 8
MAX_STEP = 8

# For putting guesses in order, in clocks of one compute unit.
PRODUCT_CLOCKS = 128  # a panel times a panel
FETCH_CLOCKS = 145  # a panel from the cache
GATHER_CLOCKS = {4: 400, 8: 220}  # the same without TMA, by the elements in a copy
MEMORY_CLOCKS = 620  # a panel to or from memory

Sizes = tuple[int, ...]
Place = TensorMap | Buffer


def why_not(p: Conv, target: Target) -> str | None:
    if not target.has("wgmma"):
        return "the target has no wgmma"
    if p.dtype not in (DType.FP16, DType.BF16):
        return "it takes fp16 and bf16"
    if p.groups > 1:
        return "it takes one group"
    if min(p.c, p.k) < 8:
        return "with fewer than 8 channels, nearly all of a 64-channel panel is padding"
    if p.n * max(prod(p.image), prod(p.out)) >= MAX_PIXELS // 2 or max(t.size for t in p.tensors) >= 2**38:
        return "it counts pixels in 30 bits, and elements in 38"
    return None


def simplified(p: Conv) -> Conv:
    """A filter that covers the whole image is a plain matrix product, whose channels are all of an image."""
    p = rows_as_channels(p)
    if p.filter != p.image or any(p.pad) or max(*p.dilation, *p.out) > 1 or p.x_last != p.w_last:
        return p
    ones = (1,) * p.dims
    return replace(p, c=p.c * prod(p.image), image=ones, filter=ones, stride=ones)


def is_planar(p: Conv) -> bool:
    """Whether TMA can take the channels-first x and y as they are."""
    return is_pointwise(p) and not (p.x_last or p.y_last) and prod(p.image) % 8 == 0


def gather_runs(p: Conv, tensor: Tensor) -> tuple[int, ...]:
    """The elements a copy with which the loading waves can read a tensor in place; 0 is through TMA."""
    run = gcd(prod(tensor.shape[2:]), 8)
    return (0,) if tensor.channels_last or run < 4 or is_planar(p) else (run, 0)


def copy_clocks(p: Conv, tensor: Tensor, target: Target) -> float:
    """What it costs to bring a tensor to where TMA can read it."""
    copied = not (tensor.channels_last or is_planar(p))
    return copied * 2 * tensor.nbytes / PANEL * MEMORY_CLOCKS / target.num_cu


@dataclass(frozen=True)
class Window:
    """Pixel i of `lattice` reads `source` at lower + step · i, plus up to `reach` for the taps."""

    source: Sizes
    lattice: Sizes
    lower: Sizes
    step: Sizes
    reach: Sizes

    @staticmethod
    def forward(p: Conv) -> "Window":
        reach = tuple((taps - 1) * by for taps, by in zip(p.filter, p.dilation, strict=True))
        return Window(p.image, p.out, tuple(-pad for pad in p.pad), p.stride, reach)

    @property
    def upper(self) -> Sizes:
        axes = zip(self.source, self.lattice, self.lower, self.step, strict=True)
        return tuple(lower + (count - 1) * step + 1 - size for size, count, lower, step in axes)

    @property
    def samples(self) -> bool:
        """Whether it just picks pixels of the source."""
        return not any(self.lower + self.reach) and max(self.upper) <= 0

    @property
    def pointwise(self) -> bool:
        return self.samples and self.source == self.lattice

    def why_not(self) -> str | None:
        limit = 128 if len(self.source) == 2 else 16
        corners = self.lower + self.upper
        if (
            min(corners) < -limit
            or max(corners) >= limit
            or max(self.reach) >= 2 * limit
            or max(self.step) > MAX_STEP
        ):
            return "the padding, the filter's reach or the stride is beyond what an im2col descriptor holds"
        return None

    def fetch(self, tensor: Tensor, staging: Staging, planar: bool, gather: bool) -> tuple["Window", Place]:
        """What `load_window` reads. Where a copy is needed anyway, it takes only the pixels that are read."""
        if self.pointwise:
            return self, Buffer(tensor.name) if gather else plain_map(tensor, staging, planar)
        if self.samples and not tensor.channels_last:
            packed = staging.channels_last(tensor, self.lattice, self.step)
            window = replace(self, source=self.lattice, step=(1,) * len(self.step))
            return window, rows_map(packed, tensor.shape[1], tensor.shape[0] * prod(self.lattice))
        packed = staging.channels_last(tensor)
        shape = (tensor.shape[1], *self.source[::-1], tensor.shape[0])
        strides = tuple(accumulate(self.source[::-1], mul, initial=2 * packed.pitch))
        corners = (self.lower[::-1], self.upper[::-1])
        return self, TensorMap(
            packed.buffer, 2, shape, strides, (64, 64), (1, *self.step[::-1], 1), 128, corners
        )

    def macros(self, p: Conv, planar: bool) -> dict[str, int | str]:
        """What hopper/lattice.h reads."""
        return {
            **per_axis(LATTICE=(self.lattice, 1), LOWER=(self.lower, 0), STEP=(self.step, 1)),
            "BATCH": p.n,
            "DIMS": p.dims,
            "POINTWISE": self.pointwise,
            "PLANAR": planar,
            "ELEMENT": p.dtype.ctype,
            "ELEMENT_PTX": '"f16"' if p.dtype is DType.FP16 else '"bf16"',
        }


def per_axis(**sizes: tuple[Sizes, int]) -> dict[str, int]:
    """NAME_D, NAME_H and NAME_W, from each name's values and what stands in for a missing depth."""
    return {
        f"{name}_{axis}": n
        for name, pair in sizes.items()
        for axis, n in zip("DHW", in_3d(*pair), strict=True)
    }


def _box_map(buffer: Buffer, shape: Sizes, pitch: int, box: Sizes) -> TensorMap:
    return TensorMap(buffer, 2, shape, (2 * pitch, 2 * pitch * shape[1]), box, (1, 1, 1), 128)


def rows_map(packed: Packed, channels: int, pixels: int) -> TensorMap:
    return _box_map(packed.buffer, (channels, pixels, 1), packed.pitch, (64, 64, 1))


def filters_map(packed: Packed, p: Conv) -> TensorMap:
    return _box_map(packed.buffer, (p.c, prod(p.filter), p.k), packed.pitch, (64, 1, 64))


def plain_map(tensor: Tensor, staging: Staging, planar: bool) -> TensorMap:
    """The map for `load_plain`."""
    images, channels, plane = *tensor.shape[:2], prod(tensor.shape[2:])
    if planar:
        return _box_map(Buffer(tensor.name), (plane, channels, images), plane, (64, 64, 1))
    return rows_map(staging.channels_last(tensor), channels, images * plane)


def pixel_panels(p: Conv, lattice: Sizes) -> int:
    return p.n * ceil_div(prod(lattice), 64) if is_planar(p) else ceil_div(p.n * prod(lattice), 64)


@dataclass(frozen=True)
class Tile:
    """`groups` warpgroups, each with `strips` × `width` panels of sums and `outgoing` panels to write through."""

    groups: int
    strips: int
    width: int
    outgoing: int = 1
    spare: int = 0  # panels of shared memory left to the L1 cache, through which 8-byte gathers pass

    @staticmethod
    def of(params: Params) -> "Tile":
        return Tile(**{field.name: params[field.name] for field in fields(Tile)})

    @staticmethod
    @lru_cache
    def every(target: Target, run: int) -> list["Tile"]:
        """Those that fit, if gathers copy `run` elements. A thread has registers for four panels of sums."""
        shapes = ((1, 1), (1, 2), (1, 3), (1, 4), (2, 1), (2, 2))
        tiles = (
            Tile(groups, strips, width, outgoing, spare)
            for groups, (strips, width), spare in product((2, 3), shapes, (4, 8, 0) if run == 4 else (0,))
            for outgoing in sorted({1, min(2, strips * width), strips * width})
        )
        return [tile for tile in tiles if tile.stages(target) >= 3]

    @property
    def height(self) -> int:
        return self.groups * self.strips

    def chunk_clocks(self, run: int, gathered: int) -> float:
        """A narrow product is bound by reading shared memory, and a small tile by fetching its panels."""
        products = PRODUCT_CLOCKS * self.height * max(self.width, 1.25)
        gathering = GATHER_CLOCKS.get(run, 0) * gathered * (1 - self.spare / 50)
        return max(products + gathering / 10, FETCH_CLOCKS * (self.height + self.width), gathering)

    def stages(self, target: Target) -> int:
        room = target.shared_per_block // PANEL - self.groups * self.outgoing - self.spare
        return min(room // (self.height + self.width), MAX_STAGES)

    def launch(
        self, build: Build, kernel: str, tiles: int, places: tuple[Place, Place, Place], target: Target
    ) -> Launch:
        """`places` are A, B and the result. `build` has the job's macros, and gets the pipeline's."""
        stages = self.stages(target)
        gather_a, gather_b, scatter = (isinstance(place, Buffer) for place in places)
        macros = {
            **dict(build.defines),
            "GROUPS": self.groups,
            "STRIPS": self.strips,
            "TILE_N": self.width,
            "OUTGOING": self.outgoing,
            "STAGES": stages,
            "GATHER_A": gather_a,
            "GATHER_B": gather_b,
            "SENT": not scatter,
        }
        grid, threads = (min(tiles, target.num_cu), 1, 1), 128 * (self.groups + 1)
        panels = stages * (self.height + self.width) + self.groups * self.outgoing
        shared = panels * PANEL + 16 * stages
        return Launch(Build.of(build.file, macros), kernel, grid, threads, places, shared, early=True)
