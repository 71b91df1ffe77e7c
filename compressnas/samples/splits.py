"""Which samples fit, which choose between candidates, and which verify the result. A group stays in one split."""

from typing import NamedTuple

import numpy as np

MIN_SAMPLES = 8
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000
MAX_VERIFYING_SHARE = 0.7
LEAST_FITTING = 4
LEAST_CHOOSING = 2


class Split(NamedTuple):
    """The indices of the samples in each split, and each sample's group."""

    fit: np.ndarray
    choose: np.ndarray
    verify: np.ndarray
    groups: np.ndarray


def renumbered(groups: np.ndarray) -> np.ndarray:
    """The same groups, numbered from 0 in the order in which they first appear."""
    _, firsts, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[inverse]


def split(groups: np.ndarray, seed: int, stream: bool, verifying: int = 0) -> Split:
    """Split three ways, with `verifying` groups to verify where that is more than usual and can be spared."""
    units = groups
    if groups.max() + 1 < MIN_SAMPLES:
        units = np.arange(len(groups))
        verifying = 0  # More samples of the same few groups are no more evidence.
    if stream:
        return _split_stream(groups, units, verifying)
    sizes = np.bincount(units)
    order = np.random.default_rng(seed).permutation(len(sizes))
    # A group that dwarfs the others would take most samples away from the fit, and still count once.
    dwarfing = sizes[order] > max(HELD_OUT_SHARE * len(units), 4 * np.median(sizes))
    order = order[np.argsort(~dwarfing, kind="stable")]
    held = _usually_held(len(order))
    choosing, verifying = _held_out(len(order), verifying)
    rest, choose, verify = np.split(order, [len(order) - 2 * held, len(order) - held])
    spare = np.concatenate([rest, choose[choosing:]])
    fit, taken = np.split(spare, [len(spare) - (verifying - held)])
    verify = np.concatenate([verify, taken[::-1]])
    turns = _turns(units, seed)
    return Split(
        _members(fit, units, turns),
        _members(choose[:choosing], units, turns)[:MAX_HELD_OUT],
        _members(verify, units, turns)[: max(verifying, MAX_HELD_OUT)],
        groups,
    )


def split_labelled(groups: np.ndarray, labelled: np.ndarray, seed: int, verifying: int = 0) -> Split:
    """Only samples with labels choose and verify. The others fit, unless their group is held out."""
    members = np.flatnonzero(labelled)
    fit, choose, verify = (members[part] for part in split(renumbered(groups[members]), seed, False, verifying)[:3])
    others = np.flatnonzero(~labelled & ~np.isin(groups, groups[[*choose, *verify]]))
    if len(others) >= len(fit):  # They can stand in for the labelled ones, which are worth more as evidence.
        spare = list(dict.fromkeys(groups[fit]))[: max(verifying - len(set(groups[verify])), 0)]
        moving, others = np.isin(groups[fit], spare), others[~np.isin(groups[others], spare)]
        fit, verify = fit[~moving], np.append(verify, fit[moving])
    return Split(np.random.default_rng(seed).permutation(np.append(fit, others)), choose, verify, groups)


def _usually_held(count: int) -> int:
    return min(max(round(count * HELD_OUT_SHARE), min(count // 5, 32), LEAST_CHOOSING), MAX_HELD_OUT)


def _held_out(count: int, wanted: int) -> tuple[int, int]:
    """How many of `count` groups choose, and how many verify."""
    held = _usually_held(count)
    most = min(int(count * MAX_VERIFYING_SHARE), count - LEAST_FITTING - LEAST_CHOOSING)
    verifying = max(held, min(wanted, most))
    left = count - verifying
    return max(min(held, left // 2, left - LEAST_FITTING), LEAST_CHOOSING), verifying


def _turns(units: np.ndarray, seed: int) -> np.ndarray:
    """Each sample's place within its group, in a random order."""
    order = np.lexsort((np.random.default_rng(seed).permutation(len(units)), units))
    turns = np.empty(len(units), int)
    turns[order] = np.arange(len(units)) - np.searchsorted(units[order], units[order])
    return turns


def _members(chosen: np.ndarray, units: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The samples of the chosen groups: one of each, then another of each, so that any prefix covers the most."""
    places = np.full(units.max() + 1, -1)
    places[chosen] = np.arange(len(chosen))
    members = np.flatnonzero(places[units] >= 0)
    return members[np.lexsort((places[units[members]], turns[members]))]


def _split_stream(groups: np.ndarray, units: np.ndarray, verifying: int) -> Split:
    """A stream is cut in two places, each where a new group begins."""
    _, starts = np.unique(units, return_index=True)
    choosing, verifying = _held_out(len(starts), verifying)
    fit, choose, verify = np.split(np.arange(len(units)), starts[[-choosing - verifying, -verifying]])
    if units is groups:
        # What repeats an earlier part cannot be moved there, so all such samples of a part count once together.
        groups = groups.copy()
        for part in (choose, verify):
            groups[part[units[part] < units[part[0]]]] = groups.max() + 1
    return Split(fit, choose, verify, renumbered(groups))
