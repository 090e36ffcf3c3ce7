"""Kernel Tuner's own strategies, with their default settings, on the records of benchmarks.search."""

import contextlib
import io
import random
import warnings
from math import inf

import numpy as np
from kernel_tuner import util
from kernel_tuner.interface import Options, strategy_map
from kernel_tuner.runners.simulation import SimulationRunner
from kernel_tuner.searchspace import Searchspace

from finfarm.tuning.strategy import Point

STRATEGIES = (
    *(
        "adaptive_tabu_greywolf",
        "basinhopping",
        "bayes_opt",
        "diff_evo",
        "dual_annealing",
        "firefly_algorithm",
    ),
    *(
        "genetic_algorithm",
        "greedy_ils",
        "greedy_mls",
        "hybrid_vndx",
        "minimize",
        "mls",
        "ordered_greedy_mls",
    ),
    *("pso", "simulated_annealing"),
)


class Runner(SimulationRunner):
    """Stops a strategy that goes round in circles, as some do among points that they have seen."""

    patience = 1000  # calls in all, which is some 40 a try

    def run(self, configs, options):
        self.patience -= 1
        if self.patience < 0:
            raise util.StopCriterionReached("no progress")
        return super().run(configs, options)


def replay(name: str, record, tries: int, seed: int) -> list[Point]:
    """The space has the solver as one more parameter. Repeats and points outside it cost no try."""
    names = sorted({name for space in record.spaces.values() for name in space[0]})
    points, cache = {}, {}
    for number, (solver, space) in enumerate(record.spaces.items()):
        for position, params in enumerate(space):
            config = {"solver": number, **{name: params.get(name, 0) for name in names}}
            key, time = ",".join(map(str, config.values())), record.times[solver, position]
            points[key] = solver, position
            cache[key] = config | (
                {"time": time} if time < inf else {"__error__": util.RuntimeFailedConfig()}
            )
    choices = {name: sorted({config[name] for config in cache.values()}) for name in ("solver", *names)}
    space = Searchspace(None, None, None, from_cache={"tune_params": choices, "cache": cache})
    runner = Runner(None, Options(kernel_name="replay"), Options(quiet=True), 1, None)
    options = Options(
        tune_params=choices,
        cache=cache,
        budget=util.TuningBudget(None, tries),
        max_fevals=tries,
        strategy_options=Options(max_fevals=tries),
        objective=["time"],
        objective_higher_is_better=[False],
        metrics=None,
        restrictions=None,
        verbose=False,
    )
    random.seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        strategy_map[name].tune(space, runner, options)
    return [points[key] for key in runner.visited_results]
