"""The chips that finfarm compiles for."""

import os
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from finfarm.core.errors import RefusedError

Platform = Literal["amd", "nvidia", "cpu"]
KIB = 1024
MAX_CU = 4096


@dataclass(frozen=True)
class Target:
    """All that a solver and a compiler may know about a chip.

    A kernel sees each of `features` as a macro: "mfma" is HAS_MFMA.
    """

    arch: str
    platform: Platform
    num_cu: int
    wave: int
    shared_per_block: int
    shared_per_cu: int
    threads_per_cu: int
    fp32_rate: int  # peak FLOPs a clock on one compute unit
    fp16_rate: int
    features: frozenset[str] = frozenset()
    switches: tuple[str, ...] = ()  # the modes that an AMD target id may set
    modes: tuple[str, ...] = ()  # the modes that this one sets, such as "xnack-"

    @property
    def id(self) -> str:
        """The name that clang takes, such as gfx908:sramecc+:xnack-."""
        return ":".join((self.arch, *self.modes))

    def has(self, feature: str) -> bool:
        return feature in self.features

    def imitated(self, num_cu: int = 2) -> "Target":
        """This chip's wave size, matrix layout and limits, compiled for the CPU and run there."""
        return replace(self, platform="cpu", num_cu=num_cu, modes=())

    @staticmethod
    @lru_cache(typed=True)
    def parse(name: str, num_cu: int | None = None) -> "Target":
        """The target for an arch as users, Tuna and the HIP runtime spell it."""
        arch, *modes = name.strip().lower().replace("sram-ecc", "sramecc").split(":")
        target = TARGETS.get("sm_90" if arch == "sm_90a" else arch)
        if target is None:
            if arch in ("gfx940", "gfx941"):
                raise RefusedError(f"clang no longer builds for {arch}: use gfx942, which replaced it")
            cause = f"unknown arch {name[:80]!r}" if name.strip() else "the arch is empty"
            raise RefusedError(f"{cause}; the targets are {', '.join(TARGETS)}")
        for mode in modes:
            if mode[:-1] not in target.switches or mode[-1] not in "+-":
                raise RefusedError(f"no such target {name[:80]!r}: {arch} has no mode {mode[:80]!r}")
        if len({mode[:-1] for mode in modes}) < len(modes):
            raise RefusedError(f"no such target {name[:80]!r}: a mode is given twice")
        check_num_cu(num_cu)
        return replace(target, num_cu=num_cu or target.num_cu, modes=tuple(sorted(modes)))


def check_num_cu(num_cu: int | None) -> None:
    if num_cu is not None and not 1 <= num_cu <= MAX_CU:
        raise RefusedError(f"num_cu must be between 1 and {MAX_CU}, not {num_cu}")


def _gcn(arch: str, num_cu: int, fp32: int, fp16: int, features: str = "", lds: int = 64 * KIB) -> Target:
    switches = ("xnack",) if arch == "gfx900" else ("sramecc", "xnack")
    names = frozenset(("buffer_load", *features.split()))
    return Target(arch, "amd", num_cu, 64, lds, lds, 2048, fp32, fp16, names, switches)


def _rdna(arch: str, num_cu: int, fp32: int, fp16: int, features: str = "") -> Target:
    """HIP counts work-group processors, pairs of compute units, on these chips; so does `num_cu`."""
    switches = ("xnack",) if arch.startswith("gfx101") else ()
    names = frozenset(("buffer_load", *features.split()))
    return Target(arch, "amd", num_cu, 32, 64 * KIB, 128 * KIB, 2048, fp32, fp16, names, switches)


def _nvidia(arch: str, num_cu: int, kib: int, threads: int, fp32: int, fp16: int, extra: str = "") -> Target:
    features = frozenset(("mma", "async_copy", *extra.split()))
    return Target(arch, "nvidia", num_cu, 32, (kib - 1) * KIB, kib * KIB, threads, fp32, fp16, features)


TARGETS = {
    target.arch: target
    for target in (
        _gcn("gfx900", 64, 128, 256),
        _gcn("gfx906", 60, 128, 256),
        _gcn("gfx908", 120, 128, 1024, "mfma mfma_i8_k16"),
        _gcn("gfx90a", 110, 256, 1024, "mfma mfma_bf16_1k mfma_i8_k16 mfma_flush"),
        _gcn("gfx942", 304, 256, 2048, "mfma mfma_bf16_1k mfma_i8_k32 mfma_xf32 xcds"),
        _gcn(
            "gfx950",
            256,
            256,
            4096,
            "mfma mfma_bf16_1k mfma_i8_k32 mfma_wide xcds lds_load lds_transpose",
            lds=160 * KIB,
        ),
        _rdna("gfx1010", 20, 256, 512),
        _rdna("gfx1011", 20, 256, 512),
        _rdna("gfx1012", 11, 256, 512),
        _rdna("gfx1013", 12, 256, 512),
        _rdna("gfx1030", 36, 256, 512),
        _rdna("gfx1031", 20, 256, 512),
        _rdna("gfx1032", 16, 256, 512),
        _rdna("gfx1033", 4, 256, 512),
        _rdna("gfx1034", 8, 256, 512),
        _rdna("gfx1035", 6, 256, 512),
        _rdna("gfx1036", 1, 256, 512),
        _rdna("gfx1100", 48, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1101", 30, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1102", 16, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1103", 6, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1150", 8, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1151", 20, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1152", 4, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1153", 2, 512, 1024, "wmma_gfx11"),
        _rdna("gfx1200", 16, 512, 2048, "wmma_gfx12"),
        _rdna("gfx1201", 32, 512, 2048, "wmma_gfx12"),
        Target("sm_75", "nvidia", 40, 32, 64 * KIB, 64 * KIB, 1024, 128, 256),  # without its tensor cores
        _nvidia("sm_80", 108, 164, 2048, 128, 2048),
        _nvidia("sm_86", 84, 100, 1536, 256, 1024),
        _nvidia("sm_87", 16, 164, 1536, 256, 2048),
        _nvidia("sm_89", 128, 100, 1536, 256, 1024),
        _nvidia("sm_90", 132, 228, 2048, 256, 4096, "cluster early_start tma wgmma"),
        _nvidia("sm_100", 148, 228, 2048, 256, 8192, "cluster early_start tma"),
        _nvidia("sm_103", 160, 228, 2048, 256, 8192, "cluster early_start tma"),
        _nvidia("sm_120", 170, 100, 1536, 256, 1024),
        _nvidia("sm_121", 48, 100, 1536, 256, 1024),
        Target("cpu", "cpu", os.cpu_count() or 1, 32, 64 * KIB, 64 * KIB, 1024, 32, 32),
    )
}
