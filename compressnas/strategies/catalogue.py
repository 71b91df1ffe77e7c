"""The strategies by name."""

from collections.abc import Callable

from compressnas.errors import InputError
from compressnas.strategies import forest, sampling, submodular
from compressnas.strategies.search import Search, Steps


def _reinforce(search: Search) -> Steps:
    from compressnas.strategies.controller import reinforce  # It alone needs torch.

    return reinforce(search)


FOR_WIDTHS: dict[str, Callable[[Search], Steps]] = {
    "gain-greedy": submodular.gain_greedy,
    "ratio-greedy": submodular.ratio_greedy,
    "double-greedy": submodular.deterministic_double,
    "random-double-greedy": submodular.randomised_double,
}
STRATEGIES: dict[str, Callable[[Search], Steps]] = {
    "rmi": forest.rmi,
    "evolution": sampling.evolution,
    "reinforce": _reinforce,
    "random": sampling.random,
    **FOR_WIDTHS,
}


def check_strategy(name: str, also: str | None = None) -> str:
    known = [*filter(None, [also]), *STRATEGIES]
    typed = name.strip().lower().replace("_", "-")
    if typed not in known:
        raise InputError(f"There is no strategy '{name}'; choose among {', '.join(known)}.")
    return typed
