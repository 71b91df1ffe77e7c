"""Random search, and regularised evolution (Real et al., 2019)."""

import numpy as np

from compressnas.strategies.search import Search, Steps

MAX_POPULATION = 64
TOURNAMENT = 8
MUTATION_TRIES = 64


def random(search: Search) -> Steps:
    while len(plans := search.draw(search.options.batch)):
        yield plans


def evolution(search: Search) -> Steps:
    """The best of a random few has a child, and the oldest dies."""
    size = int(np.clip(search.left // 6, 2, MAX_POPULATION))
    while len(search.trials) < min(size, max(search.left // 2, 2)) and len(plans := search.draw(search.options.batch)):
        yield plans
    while search.trials:
        population = [trial for trial in search.trials.values() if trial.fits][-size:]
        children = []
        for _ in range(search.options.batch if population else 0):
            rivals = search.random.integers(len(population), size=TOURNAMENT)
            parent = max((population[index] for index in rivals), key=lambda trial: trial.score)
            mutants = search.space.mutate(np.tile(parent.plan, (MUTATION_TRIES, 1)), search.random)
            # One edit if that leads anywhere new within the budget, or else two.
            mutants = np.vstack([mutants, search.space.mutate(mutants, search.random)])
            children += list(search.new(mutants[search.feasible.fits(mutants)], 1))
        plans = np.array(children) if children else search.draw(search.options.batch)
        if not len(plans):
            return
        yield plans
