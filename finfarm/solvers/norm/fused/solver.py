"""Both passes in one kernel, with data kept on chip between them. The solvers differ in who shares a slab."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from finfarm.core import RefusedError, Target
from finfarm.core.operation import P
from finfarm.core.plan import WORKSPACE, Buffer, Clear, Plan
from finfarm.operations.batchnorm.problem import BatchNorm
from finfarm.operations.groupnorm.problem import GroupNorm
from finfarm.solvers.base import Params, ceil_div, round_up
from finfarm.solvers.norm.tiling import Tiling, fastest, tilings
from finfarm.solvers.norm.view import BatchNormSolver, GroupNormSolver, Norm, NormSolver
from finfarm.solvers.sizes import Divisor, Size

MAX_STEPS = 2048  # for a thread; a longer sum is slow, and its rounding errors add up
LOADS = (125, 200)
WORDS_PER_US = 5000  # of partial totals, that the blocks of one compute unit wait for and add up


def _fewest_teams(slabs: int, most: int) -> Iterator[int]:
    """For each number of rounds, the fewest teams that take all the slabs in so many."""
    teams = 1
    while teams <= most:
        yield teams
        if teams == slabs:
            return
        teams = ceil_div(slabs, ceil_div(slabs, teams) - 1)


class Fused(NormSolver[P]):
    kernel: str
    pause_us: float
    wrong_size: str
    clustered = cooperative = False

    @abstractmethod
    def teams(self, tiling: Tiling) -> Iterable[Params]:
        """The parameters for each size of team that is worth trying."""

    def team(self, tiling: Tiling, params: Params) -> int:
        if tiling.steps(params["team"]) > MAX_STEPS:
            raise RefusedError(f"a thread would add up more than {MAX_STEPS} vectors")
        return params["team"]

    def why_not(self, problem: P, target: Target) -> str | None:
        norm = self.view(problem)
        if reason := super().why_not(problem, target):
            return reason
        if self.clustered and not target.has("cluster"):
            return "the target has no thread-block clusters"
        if norm.three_passes:
            return "going back through an activation without saved statistics takes a third pass"
        tried = islice(self._tilings(norm, target), 1 if self.dynamic else None)  # one limit, for all sizes
        if any(any(self.teams(tiling)) for tiling in tried):
            return None
        if any(self._tilings(norm, target)):
            return f"the {norm.count} values of a mean are too {self.wrong_size}"
        return f"a group of {norm.group} channels is too wide for a block"

    def space(self, problem: P, target: Target) -> list[Params]:
        estimates = []
        for tiling in self._tilings(self.view(problem), target):
            for sharing in self.teams(tiling):
                team = self.team(tiling, sharing)
                for atomic in self._exchanges(tiling, team):
                    words_read = (
                        team * tiling.totals * tiling.per_cu if self.cooperative and not atomic else 0
                    )
                    pause_us = self.pause_us + words_read / WORDS_PER_US
                    time = tiling.estimate_us(
                        team, self._kept(tiling, team), pause_us, clustered=self.clustered
                    )
                    estimates.append((time, tiling.params(**sharing, atomic=atomic)))
        return fastest(estimates)

    def _tilings(self, norm: Norm, target: Target) -> Iterator[Tiling]:
        whole_groups = (tiling for tiling in tilings(norm, target) if tiling.tiles == 1)
        return (tiling for tiling in whole_groups if tiling.room(cooperative=self.cooperative) >= 0)

    def _kept(self, tiling: Tiling, team: int) -> int:
        return min(tiling.steps(team), tiling.room(cooperative=self.cooperative) // tiling.step_bytes)

    def _exchanges(self, tiling: Tiling, team: int) -> tuple[int, ...]:
        """The values of `atomic` worth trying: it pays where each thread would add up many partial totals."""
        many = team > 4 and team * tiling.totals >= 4 * tiling.threads
        return (0, 1) if many and not self.clustered else (0,)

    def plan(self, problem: P, target: Target, params: Params) -> Plan:
        norm, atomic = self.view(problem), params["atomic"]
        tiling = Tiling.of(norm, target, params)
        team = self.team(tiling, params)
        kept, name = self._kept(tiling, team), f"{norm.prefix}_{self.kernel}"
        teams = tiling.slabs if self.clustered else min(tiling.slabs, tiling.resident // team)

        counters = round_up(4 * tiling.slabs, 256) if atomic else 0
        through_workspace = self.cooperative or (self.clustered and target.platform == "cpu")
        partials = tiling.partials_bytes(1 if atomic else team) if through_workspace else 0
        terms = tiling.terms_bytes(team)
        offsets = ((counters, 0), (partials, counters), (terms, counters + partials))

        kernels = tiling.kernels(
            "fused",
            team,
            NAME=name,
            TEAMS=Size(teams),
            KEPT=Size(kept),
            MOST_MEMBERS=tiling.resident if self.dynamic else team,
            CLUSTERED=self.clustered,
            ATOMIC=atomic,
        )
        buffers = (Buffer(WORKSPACE, at) if size else Buffer(None) for size, at in offsets)
        launch = replace(
            kernels.launch(name, teams * team, *norm.operands(), *buffers),
            shared_bytes=kept * tiling.step_bytes,
            cluster=team if self.clustered else 1,
            cooperative=self.cooperative,
            early=not self.cooperative,
        )
        clears = [Clear(Buffer(WORKSPACE), counters + partials)] if self.cooperative else []
        trailing = tiling.parameter_gradients(kernels, team, counters + partials)
        return Plan((*clears, launch, *trailing), counters + partials + terms, deterministic=not atomic)


class Block(Fused[P]):
    kernel = "block"
    pause_us = 2.0
    wrong_size = "many for one block"

    def teams(self, tiling: Tiling) -> Iterable[Params]:
        return [{"team": 1}] if tiling.steps(1) <= MAX_STEPS else []


class Cluster(Fused[P]):
    kernel = "cluster"
    pause_us = 2.2
    wrong_size = "few or too many for a cluster"
    clustered = True

    def teams(self, tiling: Tiling) -> Iterable[Params]:
        if self.dynamic:  # it must take the smallest images too
            return ({"team": team} for team in (8, 4, 2) if tiling.steps(team) <= MAX_STEPS)
        return [{"team": team} for team in (2, 4, 8) if team <= tiling.steps(1) <= team * MAX_STEPS]


class Team(Fused[P]):
    kernel = "team"
    pause_us = 4.5
    wrong_size = "few to share among blocks"
    cooperative = True

    def teams(self, tiling: Tiling) -> Iterable[Params]:
        """The sizes that use every resident block and need the fewest rounds, from one slab at a time to all."""
        if self.dynamic:
            return [{"load": load} for load in LOADS]
        slabs, resident, steps = tiling.slabs, tiling.resident, tiling.steps(1)
        sizes = {min(resident // teams, steps) for teams in _fewest_teams(slabs, resident)}
        return [{"team": team} for team in sorted(sizes - {1})]

    def team(self, tiling: Tiling, params: Params) -> int:
        """The dynamic form takes the fewest rounds in which a thread has `load` percent of what it can keep."""
        if not self.dynamic:
            return params["team"]
        slabs, resident, steps = tiling.slabs, tiling.resident, tiling.steps(1)
        most = max(1, tiling.room(cooperative=True) // tiling.step_bytes * params["load"] // 100)
        rounds = ceil_div(slabs, max(1, resident // ceil_div(steps, most)))
        return Divisor(min(resident // ceil_div(slabs, rounds), steps))


class BatchNormBlock(Block[BatchNorm], BatchNormSolver):
    """A block for each channel, or for each few. No workspace."""


class BatchNormCluster(Cluster[BatchNorm], BatchNormSolver):
    """The blocks of a cluster share a channel, and exchange their sums at a hardware barrier."""


class BatchNormTeam(Team[BatchNorm], BatchNormSolver):
    """Up to the whole chip holds a channel, so even the largest are read only once."""


class GroupNormBlock(Block[GroupNorm], GroupNormSolver):
    """A block for each group of an image, or for each few."""


class GroupNormCluster(Cluster[GroupNorm], GroupNormSolver):
    """The blocks of a cluster share a group, and exchange their sums at a hardware barrier."""


class GroupNormTeam(Team[GroupNorm], GroupNormSolver):
    """Up to the whole chip holds a group, so even the largest are read only once."""


class BatchNormBlockDynamic(BatchNormBlock):
    """BatchNormBlock with the batch and the image's sizes as arguments."""

    dynamic = True


class BatchNormClusterDynamic(BatchNormCluster):
    """BatchNormCluster with the batch and the image's sizes as arguments."""

    dynamic = True


class BatchNormTeamDynamic(BatchNormTeam):
    """BatchNormTeam with the batch and the image's sizes as arguments."""

    dynamic = True


class GroupNormBlockDynamic(GroupNormBlock):
    """GroupNormBlock with the batch and the image's sizes as arguments."""

    dynamic = True


class GroupNormClusterDynamic(GroupNormCluster):
    """GroupNormCluster with the batch and the image's sizes as arguments."""

    dynamic = True


class GroupNormTeamDynamic(GroupNormTeam):
    """GroupNormTeam with the batch and the image's sizes as arguments."""

    dynamic = True
