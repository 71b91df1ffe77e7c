"""From labels to removable units, and from units to the groups whose width can be chosen."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from compressnas.channels.labels import Labels, Reader
from compressnas.channels.rules import RULES, Unsupported
from compressnas.graph.nodes import operator, reads, subgraphs, weight
from compressnas.graph.runtime import Trace
from compressnas.graph.structure import post_processing


@dataclass(frozen=True)
class Group:
    """A group is the units that sit in the same places, so that only their number matters for speed."""

    units: np.ndarray
    producers: tuple[str, ...]
    channels_per_unit: int  # In the layer where a unit is narrowest.
    places: dict[tuple[str, int], int]  # (value, axis) -> positions that one unit takes there.
    readers: tuple[Reader, ...]


@dataclass(frozen=True)
class Coupling:
    """A coupling says which channels of a graph must be removed together, and why others cannot be."""

    seen: Trace
    units: dict[tuple[str, int], np.ndarray]  # (value, axis) -> the unit at each position.
    groups: list[Group]
    frozen: dict[str, str]  # Layer -> why none of its outputs can go.
    states: dict[str, str]


def couple(model: ir.Model, seen: Trace, states: dict[str, str]) -> Coupling:
    labels, producers = _label(model, seen, states)
    unit_of = labels.units()
    units = {
        (name, axis): unit_of[positions]
        for name, axes in labels.axes.items()
        for axis, positions in enumerate(axes)
        if positions is not None and len(positions)
    }
    reasons = np.full(unit_of.max() + 1, "", object)
    for positions, reason in reversed(labels.frozen):
        reasons[unit_of[positions]] = reason
    made = {name: unit_of[outputs] for name, outputs in producers.items()}
    groups = _groups(units, made, reasons == "", labels.readers)
    shrinking = {name for group in groups for name in group.producers}
    frozen = {}
    for node in model.graph:
        if subgraphs(node):
            frozen[node.name] = f"{node.op_type} holds subgraphs, which are kept as they are"
        elif weight(node) is not None and node.name not in shrinking:
            found = filter(None, reasons[made.get(node.name, [])])
            frozen[node.name] = next(found, "its outputs are fixed, or too few to choose among")
    return Coupling(seen, units, groups, frozen, states)


def _label(model: ir.Model, seen: Trace, states: dict[str, str]) -> tuple[Labels, dict[str, np.ndarray]]:
    labels = Labels(seen)
    for value in model.graph.inputs:
        if value.name in states:  # Its last axis may narrow inside the model; see slicing.
            *leading, width = seen.shape(value)
            labels.assign(value, [*[None] * len(leading), labels.fresh(width)])
    after = post_processing(model)
    producers = {}
    for node in model.graph:
        labels.context = f"{node.op_type} '{node.name}' ties them to an axis that cannot change"
        known = len(labels.produced)
        try:
            if operator(node) not in RULES or node in after:
                raise Unsupported
            axes = RULES[node.op_type](labels, node)
        except Unsupported:
            why = "post-processes them" if node in after else "has no channel rule"
            touched = [axis for value in reads(node) for axis in labels.of(value)]
            labels.freeze(*touched, reason=f"{operator(node)} '{node.name}' {why}")
            continue
        labels.assign(node.outputs[0], axes)
        if len(labels.produced) > known:
            producers[node.name] = labels.produced[-1]
    returned = {output: state for state, output in states.items()}
    for value in model.graph.outputs:
        labels.context = f"they reach the output '{value.name}'"
        axes = labels.of(value)
        if value.name in returned:
            labels.tie(axes.pop(), labels.axes[returned[value.name]][-1])
        labels.freeze(*axes)
    return labels, producers


def _groups(
    units: dict[tuple[str, int], np.ndarray], made: dict[str, np.ndarray], free: np.ndarray, readers: list[Reader]
) -> list[Group]:
    # Equal sums of random place codes mean equal places, which keeps this linear in the size of the graph.
    codes = np.random.default_rng(0).integers(1, 2**63, len(units), np.uint64)
    footprint = np.zeros(len(free), np.uint64)
    for code, axis_units in zip(codes, units.values(), strict=True):
        np.add.at(footprint, axis_units, code)
    candidates = np.unique(np.concatenate([np.zeros(0, int), *made.values()]))
    candidates = candidates[free[candidates]]
    _, first, membership = np.unique(footprint[candidates], return_index=True, return_inverse=True)
    leader_of = np.full(len(free), -1)
    leader_of[candidates[first]] = np.arange(len(first))

    def counts(arrays: dict) -> list[dict]:
        found: list[dict] = [{} for _ in first]
        for key, axis_units in arrays.items():
            leaders = leader_of[axis_units]
            for group, count in zip(*np.unique(leaders[leaders >= 0], return_counts=True), strict=True):
                found[group][key] = int(count)
        return found

    places = counts(units)
    producers = counts(made)
    read_at = counts({reader: units[key] for reader in readers if (key := (reader.value, reader.axis)) in units})
    groups = [
        Group(
            candidates[membership == g], tuple(producers[g]), min(producers[g].values()), places[g], tuple(read_at[g])
        )
        for g in np.argsort(first)
    ]
    return [group for group in groups if len(group.units) > 1 and group.readers]
