"""The search of RMI-NAS (Zheng et al., 2022): a random forest learns what the best few have in common."""

import numpy as np

from compressnas.strategies.search import FAILED, Search, Steps

WARM_UP = 100
GOOD_SHARE = 0.05
CANDIDATES = 1000
FURTHER_GOOD = 100
ELITE = 50


def _scored(search: Search) -> tuple[np.ndarray, np.ndarray]:
    trials = search.trials.values()
    return np.array([trial.plan for trial in trials]), np.array([trial.score for trial in trials])


def _likeliest(search: Search, threshold: float, count: int) -> np.ndarray:
    from sklearn.ensemble import RandomForestClassifier

    plans, scores = _scored(search)
    space = search.space
    candidates = search.feasible.draw(search.random, CANDIDATES)
    good = scores > threshold
    if good.any() and not good.all():
        forest = RandomForestClassifier(search.options.trees, random_state=search.random.integers(2**31))
        odds = forest.fit(space.coordinates(plans), good).predict_proba(space.coordinates(candidates))[:, 1]
        candidates = candidates[np.argsort(-odds, kind="stable")]
    return search.new(candidates, count)


def rmi(search: Search) -> Steps:
    # The warm-up takes a third of a short search.
    while (lacking := min(WARM_UP, (len(search.trials) + search.left + 2) // 3) - len(search.trials)) > 0:
        if not len(plans := search.draw(min(lacking, search.options.batch))):
            break
        yield plans
    if not search.trials:
        return
    scores = _scored(search)[1]
    threshold = np.quantile(scores, 1 - GOOD_SHARE, method="lower") - 1e-9
    wanted = (scores > threshold).sum() + FURTHER_GOOD
    while (_scored(search)[1] > threshold).sum() < wanted and search.left > 1:  # One is kept for the mode.
        if not len(plans := _likeliest(search, threshold, min(search.options.batch, search.left - 1))):
            break
        yield plans
    elite = [trial for trial in search.ranking() if trial.score > max(threshold, FAILED)][:ELITE]
    if not elite:
        return
    mode = search.space.mode(np.array([trial.plan for trial in elite]))
    search.notes["mode_fits"] = bool(search.feasible.fits(mode[None])[0])
    if search.notes["mode_fits"]:  # A mode can break the budget that all its sources keep, and can be a poor mixture.
        (score,) = yield mode[None]
        search.notes["mode_score"] = float(score) if score > FAILED else None
        search.mode = mode if score > threshold else None
