"""Both passes in one kernel, with data kept on chip between them. The solvers differ in who shares a slab."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from finfarm.core import Target
from finfarm.core.plan import WORKSPACE, Buffer, Clear, Launch, Plan
from finfarm.operations.batchnorm.problem import BatchNorm, Phase
from finfarm.solvers.base import Params, Solver, ceil_div, round_up
from finfarm.solvers.batchnorm.tiling import Tiling, fastest, operands, tilings

MAX_STEPS = 2048  # for a thread; a longer sum is slow, and its rounding errors add up


def _kept(tiling: Tiling, team: int) -> int:
    return min(tiling.steps(team), tiling.room // tiling.step_bytes)


def _fewest_teams(slabs: int, most: int) -> Iterator[int]:
    """For each number of rounds, the fewest teams that take all the slabs in so many."""
    teams = 1
    while teams <= most:
        yield teams
        if teams == slabs:
            return
        teams = ceil_div(slabs, ceil_div(slabs, teams) - 1)


class Fused(Solver[BatchNorm]):
    kind = BatchNorm
    pause_us: float
    misfit: str
    clustered = False

    @abstractmethod
    def teams(self, tiling: Tiling) -> Iterable[int]:
        """The team sizes worth trying."""

    def why_not(self, problem: BatchNorm, target: Target) -> str | None:
        if problem.phase is Phase.INFERENCE:
            return "inference has no statistics to compute"
        if self.clustered and not target.has("cluster"):
            return "the target has no thread-block clusters"
        if not any(team for tiling in tilings(problem, target) for team in self.teams(tiling)):
            return f"a feature's {problem.count} values are too {self.misfit}"
        return None

    def space(self, problem: BatchNorm, target: Target) -> list[Params]:
        return fastest(
            [
                (
                    tiling.estimate_us(team, _kept(tiling, team), self.pause_us, atomic),
                    tiling.params(team=team, atomic=atomic),
                )
                for tiling in tilings(problem, target)
                for team in self.teams(tiling)
                for atomic in ((0,) if self.clustered else tiling.exchanges(team))
            ]
        )

    def plan(self, problem: BatchNorm, target: Target, params: Params) -> Plan:
        tiling, team, atomic = Tiling.of(problem, target, params), params["team"], params["atomic"]
        kept = _kept(tiling, team)
        cooperative = team > 1 and not self.clustered
        teams = tiling.slabs if self.clustered else min(tiling.slabs, tiling.resident // team)
        counters = round_up(4 * tiling.slabs, 256) if cooperative else 0
        shares = tiling.shares_bytes(team, atomic) if team > 1 else 0
        launch = Launch(
            tiling.build("fused", team, TEAMS=teams, KEPT=kept, CLUSTERED=self.clustered, ATOMIC=atomic),
            "finfarm_batchnorm_fused",
            (teams * team, 1, 1),
            tiling.threads,
            (
                *operands(problem),
                Buffer(WORKSPACE if shares else None, counters),
                Buffer(WORKSPACE if counters else None),
            ),
            shared_bytes=kept * tiling.step_bytes,
            cluster=team if self.clustered else 1,
            cooperative=cooperative,
            early=not cooperative,
        )
        clears = [Clear(Buffer(WORKSPACE), counters + atomic * shares)] if cooperative else []
        return Plan((*clears, launch), counters + shares, deterministic=not atomic)


class BatchNormBlock(Fused):
    """A block for each channel, or for each few. No workspace."""

    pause_us = 2.0
    misfit = "many for one block"

    def teams(self, tiling: Tiling) -> Iterable[int]:
        return [1] if tiling.steps(1) <= MAX_STEPS else []


class BatchNormCluster(Fused):
    """A thread-block cluster pools its shared memory, and meets at a hardware barrier."""

    pause_us = 3.0
    misfit = "few or too many for a cluster"
    clustered = True

    def teams(self, tiling: Tiling) -> Iterable[int]:
        return [team for team in (2, 4, 8) if team <= tiling.steps(1) <= team * MAX_STEPS]


class BatchNormTeam(Fused):
    """Up to the whole chip holds a slab, so even the largest channels are read only once."""

    pause_us = 5.0
    misfit = "few to share among blocks"

    def teams(self, tiling: Tiling) -> Iterable[int]:
        """The sizes that use every resident block and need the fewest rounds, from one slab at a time to all."""
        slabs, resident, steps = tiling.slabs, tiling.resident, tiling.steps(1)
        sizes = {min(resident // teams, steps) for teams in _fewest_teams(slabs, resident)}
        return sorted(sizes - {1})
