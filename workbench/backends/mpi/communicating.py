"""One rank's part in each kind of communication node. All that depends only on the sizes is worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from workbench.analysis.network.collectives import Message
from workbench.analysis.network.partition import IndexMap, Partition
from workbench.analysis.network.traffic import group_schedule, suppliers
from workbench.backends.mpi.exchange import ExchangePlan
from workbench.backends.mpi.wire import Wire
from workbench.ir import Sizes
from workbench.ir.placement import Grid, groups
from workbench.ir.primitives import COMBINERS
from workbench.ir.regions import Driver
from workbench.ir.types import concrete
from workbench.ops.communication import Collective, Halo, Lookup, Move, OnRank, checked_rows

type Finish = Callable[[], None]
type Action = Callable[..., tuple[np.ndarray, Finish]]  # starts; its result is whole once it has been finished
_REMEMBERED_SIZES = 64


def _own_group(grid: Grid, along: int, rank: int) -> tuple[np.ndarray, int]:
    members = groups(grid, along)
    ((row, place),) = np.argwhere(members == rank)
    return members[row], int(place)


def _move(op: Move, wire: Wire, sizes: Sizes, shape: tuple[int, ...]) -> Action:
    (whole,), rank, allowed = op.results, wire.rank, suppliers(op)
    (held_from, held_to), (from_, to) = (each.boxes(whole.shape, sizes) for each in (op.source, op.target))

    def overlap(source: int, destination: int, origin: np.ndarray) -> tuple[Any, ...]:
        start = np.maximum(held_from[source], from_[destination])
        stop = np.minimum(held_to[source], to[destination]).clip(start)
        return (*map(slice, (start - origin).tolist(), (stop - origin).tolist()), ...)

    outgoing = {peer: overlap(rank, peer, held_from[rank]) for peer in np.flatnonzero(allowed[rank]).tolist()}
    incoming = {peer: overlap(peer, rank, from_[rank]) for peer in np.flatnonzero(allowed[:, rank]).tolist()}

    def run(held: np.ndarray) -> tuple[np.ndarray, Finish]:
        result = np.empty(shape, held.dtype)
        places = {peer: result[box] for peer, box in incoming.items() if peer != rank}
        landing = {peer: a if a.flags.c_contiguous else np.empty(a.shape, a.dtype) for peer, a in places.items()}
        wait = wire.start([(peer, held[box]) for peer, box in outgoing.items() if peer != rank], [*landing.items()])
        if rank in incoming:
            result[incoming[rank]] = held[outgoing[rank]]

        def finish() -> None:
            wait()
            for peer, place in places.items():
                if landing[peer] is not place:
                    place[...] = landing[peer]

        return result, finish

    return run


def _halo(op: Halo, wire: Wire, sizes: Sizes, shape: tuple[int, ...], unread: tuple[int, ...]) -> Action:
    (whole,), dimension = op.results, op.source.cuts[op.along].dimension
    group, place = _own_group(op.grid, op.along, wire.rank)
    held_from, held_to, from_, to = (
        edges[group, dimension] for each in (op.source, op.target) for edges in each.boxes(whole.shape, sizes)
    )
    blocks = Partition([0, *held_to])
    maps = [IndexMap.of_reads(blocks, part, np.arange(from_[part], to[part])) for part in range(len(group))]
    plan = ExchangePlan.known(wire, group, maps, place)
    first, last = max(held_from[place], from_[place]), min(held_to[place], to[place])
    kept = [
        [slice(start - origin, stop - origin) for origin in (held_from[place], from_[place])]
        for start, stop in ((first, min(last, unread[0])), (max(first, *unread), last))
        if start < stop
    ]
    fetched = plan.own.remote - from_[place]

    def run(held: np.ndarray) -> tuple[np.ndarray, Finish]:
        result = np.empty(shape, held.dtype)
        rows, window = held.swapaxes(0, dimension), result.swapaxes(0, dimension)
        remote = plan.start(rows)
        for source, destination in kept:
            window[destination] = rows[source]

        def finish() -> None:
            window[fetched] = remote()

        return result, finish

    return run


def _lookup(op: Lookup, wire: Wire, sizes: Sizes, shape: tuple[int, ...]) -> Action:
    group, place = _own_group(op.grid, op.along, wire.rank)
    blocks = Partition.uniform(op.rows, len(group))

    def run(table: np.ndarray, indices: np.ndarray) -> tuple[np.ndarray, Finish]:
        rows = checked_rows(indices.ravel(), op.rows)
        found = IndexMap.of_reads(blocks, place, rows)
        remote = ExchangePlan.negotiate(wire, group, found).start(table)
        result, numbers = np.empty((len(rows), *table.shape[1:]), table.dtype), found.to_local(rows)
        local = numbers < found.local_size
        result[local] = table[numbers[local]]

        def finish() -> None:
            result[~local] = remote()[numbers[~local] - found.local_size]

        return result.reshape(shape), finish

    return run


def _run_step(
    wire: Wire, group: np.ndarray, place: int, messages: list[Message], buffer: np.ndarray, combiner: str | None
) -> None:
    sends, receives, staged = [], [], []
    for message in messages:
        parts = [buffer[each] for each in message.slices]
        if message.source == place:
            sends.append((group[message.destination], parts[0] if len(parts) == 1 else np.concatenate(parts)))
        elif len(parts) == 1 and not message.combine:
            receives.append((group[message.source], parts[0]))
        else:
            receives.append((group[message.source], landing := np.empty(sum(map(len, parts)), buffer.dtype)))
            staged.append((landing, parts, combiner if message.combine else None))
    wire.start(sends, receives)()
    for landing, parts, how in staged:
        for part in parts:
            arrived, landing = landing[: len(part)], landing[len(part) :]
            if how:
                with np.errstate(all="ignore"):
                    COMBINERS[how](part, arrived, out=part)
            else:
                part[:] = arrived


def _collective(op: Collective, wire: Wire, sizes: Sizes, shape: tuple[int, ...]) -> Action:
    group, place = _own_group(op.grid, op.along, wire.rank)
    schedule, combiner, cut = group_schedule(op, sizes, group), op.combiner, op.cut
    counts, own = np.diff(schedule.bounds), slice(*schedule.bounds[place : place + 2])
    is_native = op.algorithm.kind == "native"
    steps = [] if is_native else [schedule.messages(step, place) for step in range(len(schedule.steps))]
    # Blocks are contiguous once their dimension is outermost.
    order = sorted(range(len(shape)), key=lambda dimension: not cut or dimension != cut.dimension)
    arranged, back = [shape[dimension] for dimension in order], np.argsort(order).tolist()

    def native(held: np.ndarray) -> np.ndarray:
        if combiner:
            return wire.reduce(group, held, combiner, counts if cut else None)
        return wire.all_gather(group, held, counts)

    def scheduled(held: np.ndarray) -> np.ndarray:
        buffer = np.empty(schedule.bounds[-1], held.dtype)
        (buffer if combiner else buffer[own]).reshape(held.shape)[...] = held
        for messages in steps:
            _run_step(wire, group, place, messages, buffer, combiner)
        return buffer[own] if combiner and cut else buffer

    def run(held: np.ndarray) -> tuple[np.ndarray, Finish]:
        if op.algorithm.barrier:
            wire.barrier(group)
        flat = (native if is_native else scheduled)(held.transpose(order))
        return flat.reshape(arranged).transpose(back), lambda: None

    return run


_PREPARE: dict[type, Callable[..., Action]] = {Move: _move, Lookup: _lookup, Collective: _collective}


@dataclass
class Session:
    """What the communication nodes of one program on one rank share."""

    wire: Wire
    sent_by_node: dict[str, int] = field(default_factory=dict)  # in the last run
    unfinished: dict[str, tuple[np.ndarray, Finish]] = field(default_factory=dict)  # by node


@dataclass(frozen=True, eq=False, kw_only=True)
class Connected(OnRank):
    """A rank's part in the communication `node`, with the wire to do it on."""

    node: str
    session: Session
    actions: dict[tuple[int, ...], Action] = field(default_factory=dict)

    def _action(self, sizes: Sizes) -> Action:
        if (key := tuple(sizes.values())) not in self.actions:
            if len(self.actions) >= _REMEMBERED_SIZES:
                self.actions.clear()
            shape = concrete(self.results[0].shape, sizes)
            is_halo = isinstance(self.op, Halo)
            prepare = partial(_halo, unread=concrete(self.unread, sizes)) if is_halo else _PREPARE[type(self.op)]
            self.actions[key] = prepare(self.op, self.session.wire, sizes, shape)
        return self.actions[key]

    def run(self, driver: Driver, operands: Sequence[Any]) -> Sequence[Any]:
        session = self.session
        if self.starts:
            before = session.wire.sent.sum()
            result, finish = self._action(driver.sizes)(*operands)
            session.sent_by_node[self.node] = int(session.wire.sent.sum() - before)
        else:
            result, finish = session.unfinished.pop(self.node)
        if self.finishes:
            finish()
        else:
            session.unfinished[self.node] = result, finish
        return [result]
