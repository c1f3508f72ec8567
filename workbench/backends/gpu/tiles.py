"""Products and attention as CUDA: the loops of `tiles.cuh`, given each kernel's own reads and epilogue."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from workbench.analysis.addressing import digits_of
from workbench.analysis.gpu.access import is_pack, reads_along
from workbench.analysis.gpu.patterns import RAW_SCORE, FusedAttention, MatrixProduct, TiledKernel, total_of
from workbench.analysis.gpu.resources import lag, padded_width, resident_blocks, tile_bytes
from workbench.analysis.machine import Gpu
from workbench.backends.gpu.function import Function, KernelCode
from workbench.backends.gpu.instructions import forms_for
from workbench.backends.printer import c_type
from workbench.ir import Axis, Buffer, Int, Kernel, Scalar, Stage, Tiles
from workbench.ir.integers import axes_of, ceil_div, minimum, product, terms_of, total
from workbench.ir.kernel import loop_over
from workbench.ir.scalar import TRUE, as_scalar, guarded, loads, rewrite, select, walk
from workbench.ir.simplify import simplify, substitute

_BAND = 8  # row tiles that run together, so that they find each other's columns in the cache
_TURNS_AT_ONCE = 4


def _zero_outside(value: Scalar, position: Int, lane: Axis, extent: Int, *, whole: bool) -> Scalar:
    """If `whole`, the end falls between two chunks, and the first lane decides for all."""
    inside = simplify(as_scalar(position - lane if whole else position) < as_scalar(extent))
    value = guarded(value, inside)
    return value if value.op == "load" else simplify(select(inside, value, 0))


class TileFunction(Function):
    headers: tuple[str, ...] = ("teams.cuh", "tiles.cuh")

    def __init__(
        self, kernel: Kernel, constants: Sequence[bool], found: TiledKernel, tiles: Tiles, machine: Gpu
    ) -> None:
        super().__init__(kernel, constants)
        self.found, self.tiles = found, tiles
        self.resident, self.lag = resident_blocks(found, tiles, machine), lag(found, tiles, machine)
        self.per_panel, self.per_chunk = found.per_panel, found.per_panel // 8
        self.lane, self.tile_row = Axis("(lane)", self.per_chunk), Axis("(tile row)", 256)
        self.row_tile = loop_over("(row tile)", ceil_div(found.rows.extent, tiles.rows))
        self.use([found.epilogue], loads(*found.operands))

    def clamped(self, axis: Axis, start: Int, length: int) -> Callable[[], None]:
        """Defines `axis` for a row of a tile. Rows past the end repeat the last one, and their results are dropped."""
        position = start + self.tile_row
        return lambda: self.out.define(axis, minimum(position, axis.extent - 1) if axis.extent % length else position)

    def along_chunks(self, value: Scalar, axis: Axis, start: Int, chunk: Axis) -> Scalar:
        """`value` with `axis` running along the rows of a tile from `start`, and 0 past its end."""
        position = start + self.per_chunk * chunk + self.lane
        value = substitute(value, {axis: position})
        if axis.extent % (self.per_chunk * chunk.extent) == 0:
            return value
        return _zero_outside(value, position, self.lane, axis.extent, whole=axis.extent % self.per_chunk == 0)

    def fetcher(
        self, name: str, value: Scalar, rows: int, chunk: Axis, step: Int, place: Callable[[], None], *, down: bool
    ) -> tuple[str, str]:
        """Print the type of a tile and the function that starts filling one with `value`, and give their names."""
        out, code, turn = self.out, self.code, Axis("(turn)", rows * chunk.extent // self.tiles.threads)
        kind, fetch = code.name(name.capitalize()), code.name(f"fetch_{name}")
        shape = f"{rows}, {chunk.extent // 8}, {self.tiles.threads}, {str(down).lower()}"
        code.line(f"typedef gpu::Tile<{shape}> {kind};")

        @contextmanager
        def turns() -> Iterator[str]:
            with out.loop(turn, turn.extent, unroll=True):
                out.define(self.tile_row, f"{kind}::row({out.names[turn]})")
                out.define(chunk, f"{kind}::chunk({out.names[turn]})")
                place()
                yield out.names[turn]

        # The compiler will not move a division out of a loop, so what all steps share is worked out here.
        copies = self.copies(value)
        # A pack that a thread loads is known to be one by its own index.
        packs = set(walk(load for load in loads(value) if not copies and is_pack(load, self.lane)))
        indices = [node for node in walk([value]) if node.op == "index" and node not in packs]
        steady = {node: self.steady_part(node.data, step) for node in indices}
        tables = {part: code.name(f"{name}_start") for part in steady.values() if axes_of(part)}
        if tables:
            code.line(f"idx {', '.join(f'{table}[{turn.extent}]' for table in tables.values())};")
            with turns() as at:
                for part, table in tables.items():
                    code.line(f"gpu::pin({table}[{at}] = {out.integer(part)});")
        entries = {part: Axis(f"({table})", 2) for part, table in tables.items()}
        looked_up = {node: node.data - part + entries[part] for node, part in steady.items() if part in entries}
        value = rewrite(value, lambda node: as_scalar(looked_up[node]) if node in looked_up else node)

        step_name, tile = code.name("step"), code.name("tile")
        with (
            out.block(f"const auto {fetch} = [&](const idx {step_name}, char *const {tile}) INLINED", ";"),
            turns() as at,
        ):
            out.names.update({step: step_name} | {entries[part]: f"{tables[part]}[{at}]" for part in tables})
            target = f"{tile} + {kind}::place({at})"
            if copies:
                self.copy(value, target, copies)
            else:
                out.pack_into(value, self.lane, f"({c_type(value.dtype)} *)({target})")
        return kind, fetch

    def steady_part(self, index: Int, step: Int) -> Int:
        moving = {step, self.lane}
        steady = {m: c for m, c in terms_of(index).items() if all(atom.axes.isdisjoint(moving) for atom in m)}
        return total(coefficient * product(monomial) for monomial, coefficient in steady.items())

    def copies(self, value: Scalar) -> int:
        """How many bytes of `value` one copy can move in the background; 0 if a thread must compute them."""
        size = value.dtype.itemsize
        return 0 if value.op != "load" else 16 if is_pack(value, self.lane) else size * (size >= 4)

    def copy(self, load: Scalar, target: str, size: int) -> None:
        out, lane = self.out, self.lane
        with out.loop(lane, lane.extent, unroll=True) if size < 16 else out.block():
            if size == 16:
                out.define(lane, 0)
            source = f"{out.names[load.data]} + ({out.address(load.index[0])})"
            valid = "true" if load.guard is TRUE else out.value(load.guard)
            self.code.line(f"gpu::start_copy<{size}>({target} + {size} * {out.names[lane]}, {source}, {valid});")

    def epilogue(self, width: int, first_column: Int, rank: Int) -> None:
        """Read the parked sums along the rows, a pack at a time, and finish the kernel's own stores with them."""
        out, found, tiles = self.out, self.found, self.tiles
        share, extent = tiles.rows // tiles.split, found.columns.extent
        vector = max(16 // store.buffer.dtype.itemsize for store in found.epilogue.stores)
        vector = max(size for size in (1, 2, 4, 8) if size <= vector and extent % size == 0)
        lane, pack, row = loop_over("(lane)", vector), Axis("(pack)", width // vector), Axis("(row)", share)
        sums = Buffer("(sums)", found.sum_type, (tiles.rows * (width + 8),))
        parts = [sums[(share * part + row) * (width + 8) + vector * pack + lane] for part in range(tiles.split)]
        summed, parked = sum(parts[1:], start=parts[0]), total_of(sums.dtype)
        column = first_column + vector * pack
        stage: Stage = found.epilogue.map(
            lambda root: rewrite(
                substitute(root, {found.columns: column + lane}), lambda node: summed if node is parked else node
            )
        )
        items = share * pack.extent
        turns = ceil_div(items, tiles.threads)
        at_once = max(count for count in range(1, _TURNS_AT_ONCE + 1) if turns % count == 0)
        group, turn = loop_over("(group)", turns // at_once), loop_over("(turn)", at_once)
        thread = Axis("(thread)", tiles.threads)

        @contextmanager
        def place() -> Iterator[None]:
            item = tiles.threads * (at_once * group + turn) + thread
            out.define(row, item // pack.extent)
            out.define(pack, item % pack.extent)
            out.define(found.rows, tiles.rows * self.row_tile + share * rank + row)
            limits = [(item, items)] * bool(items % tiles.threads) + [(column, extent)] * bool(extent % width)
            limits += [(found.rows, found.rows.extent)] * bool(found.rows.extent % tiles.rows)
            with out.when(out.all_below(limits)):
                yield

        out.names[sums] = out.declare("sums", f"{c_type(sums.dtype)} *const", f"({c_type(sums.dtype)} *)gpu::shared()")
        out.define(thread, "gpu::thread()")
        with out.loop(group, turns // at_once, hint="ROLLED "):
            out.write_in_turns(stage.stores, lane, turn, place)


class ProductFunction(TileFunction):
    found: MatrixProduct

    def find_tile(self, counts: tuple[Int, Int, Int], column_tile: Int, rank: Int) -> None:
        out, (batches, row_tiles, column_tiles) = self.out, counts
        block = Axis("(block)", product(counts) * self.tiles.split)
        out.define(block, "gpu::block()")
        batch, within, own_rank = digits_of(block, (batches, row_tiles * column_tiles, self.tiles.split))
        start, height, place = (Axis(f"(band {name})", block.extent + _BAND) for name in ("start", "height", "tile"))
        out.define(start, within // (_BAND * column_tiles) * _BAND)
        out.define(height, minimum(row_tiles - start, _BAND))
        out.define(place, within - start * column_tiles)
        numbers = (batch, start + place % height, place // height, own_rank)
        for axis, number in zip((self.found.batch, self.row_tile, column_tile, rank), numbers, strict=True):
            out.define(axis, number)

    def function(self) -> KernelCode:
        found, tiles, out = self.found, self.tiles, self.out
        counts = (found.batches, ceil_div(found.rows.extent, tiles.rows), ceil_div(found.columns.extent, tiles.columns))
        column_tile, rank = loop_over("(column tile)", counts[2]), loop_over("(rank)", tiles.split)
        steps = ceil_div(found.depth.extent, self.per_panel)
        step, chunk = Axis("(step)", steps), Axis("(chunk)", 8)
        out.helpers.update(dict.fromkeys(forms_for(found.kind, tiles.columns, in_registers=False)))
        with self.body(tiles.threads, self.resident, tiles.split):
            self.find_tile(counts, column_tile, rank)
            sides = zip(
                ("left", "right"),
                found.operands,
                (found.rows, found.columns),
                (self.row_tile, column_tile),
                (tiles.rows, tiles.columns),
                strict=True,
            )
            kinds, fetches = zip(
                *(
                    self.fetcher(
                        name,
                        self.along_chunks(value, found.depth, self.per_panel * step, chunk),
                        length,
                        chunk,
                        step,
                        self.clamped(axis, length * number, length),
                        down=not reads_along(value, found.depth),
                    )
                    for name, value, axis, number, length in sides
                ),
                strict=True,
            )
            early = (all(load.data.name in self.constants for load in loads(value)) for value in found.operands)
            settings = [f"gpu::{found.kind}", *kinds, tiles.stages, self.lag, tiles.split]
            settings += [str(each).lower() for each in early]
            arguments = ", ".join([out.integer(steps), *fetches])
            self.code.line(f"gpu::product<{', '.join(map(str, settings))}>({arguments});")
            self.epilogue(tiles.columns, tiles.columns * column_tile, rank)
        return self.finished(product(counts) * tiles.split, tile_bytes(found, tiles))


class AttentionFunction(TileFunction):
    """`tiles.columns` is the number of keys in a step."""

    headers = (*TileFunction.headers, "attention.cuh")
    found: FusedAttention

    def at_key(self, value: Scalar, position: Int) -> Scalar:
        keys = self.found.keys
        value = substitute(value, {keys: position})
        whole_tiles = keys.extent % self.tiles.columns == 0
        return value if whole_tiles else _zero_outside(value, position, self.lane, keys.extent, whole=False)

    def fetchers(self, width: int) -> list[tuple[str, str]]:
        found, tiles, (queries, keys, values) = self.found, self.tiles, self.found.operands[:3]
        step, rows = Axis("(step)", ceil_div(found.keys.extent, tiles.columns)), self.tile_row
        chunk = Axis("(chunk)", 8 * ceil_div(found.depth.extent, self.per_panel))
        keys = self.at_key(keys, tiles.columns * step + rows)
        own_queries = self.clamped(found.rows, tiles.rows * self.row_tile, tiles.rows)
        fetchers = [
            self.fetcher(name, self.along_chunks(value, found.depth, 0, chunk), length, chunk, step, place, down=down)
            for name, value, length, place in (
                ("queries", queries, tiles.rows, own_queries),
                ("keys", keys, tiles.columns, lambda: None),
            )
            for down in [not reads_along(value, found.depth)]
        ]
        if found.kind == "tf32":
            chunk = Axis("(chunk)", tiles.columns // 4)
            values = self.at_key(values, tiles.columns * step + chunk // 2 * 8 + chunk % 2 + 2 * self.lane)
            place = self.clamped(found.columns, 0, width)
            return [*fetchers, self.fetcher("values", values, width, chunk, step, place, down=True)]
        chunk = Axis("(chunk)", 8 * ceil_div(width, self.per_panel))
        values = self.along_chunks(self.at_key(values, tiles.columns * step + rows), found.columns, 0, chunk)
        return [*fetchers, self.fetcher("values", values, tiles.columns, chunk, step, lambda: None, down=False)]

    def scorers(self) -> tuple[str, str]:
        """Two functions: one computes all of a score that needs no product, such as a mask, and one the rest."""
        out, code, found = self.out, self.code, self.found
        needs_product = {RAW_SCORE}
        for node in walk([found.score]):
            needs_product.update([node] * any(arg in needs_product for arg in node.args))
        parts = [node for node in walk([found.score], needs_product.__contains__) if node not in needs_product]
        ready = {node: code.name("ready") for node in parts if node.op != "const"}
        for node, name in ready.items():
            code.line(f"{c_type(node.dtype)} {name}[{self.tiles.columns // 2}];")
        prepare, score, place, key, raw = map(code.name, ("prepare", "score", "place", "key", "product"))
        with out.block(f"const auto {prepare} = [&](const i32 {place}, const idx {key}) INLINED", ";"):
            out.names[found.keys] = key
            out.define(self.tile_row, f"gpu::own_row({place} / 2 % 2)")
            self.clamped(found.rows, self.tiles.rows * self.row_tile, self.tiles.rows)()
            for node, name in ready.items():
                code.line(f"{name}[{place}] = {out.value(node)};")
        with out.block(f"const auto {score} = [&](const i32 {place}, const f32 {raw}) INLINED", ";"):
            out.names.update({RAW_SCORE: raw} | {node: f"{name}[{place}]" for node, name in ready.items()})
            code.line(f"return {out.value(found.score)};")
        return prepare, score

    def function(self) -> KernelCode:
        found, tiles, out = self.found, self.tiles, self.out
        counts, width = (found.batches, ceil_div(found.rows.extent, tiles.rows)), padded_width(found)
        out.helpers.update(dict.fromkeys(forms_for(found.kind, tiles.columns, in_registers=False)))
        out.helpers.update(dict.fromkeys(forms_for(found.kind, width, in_registers=True)))
        with self.body(tiles.threads, self.resident):
            out.define(block := Axis("(block)", product(counts)), "gpu::block()")
            for axis, number in zip((found.batch, self.row_tile), digits_of(block, counts), strict=True):
                out.define(axis, number)
            kinds, fetches = zip(*self.fetchers(width), strict=True)
            steps = ceil_div(found.depth.extent, 2 * self.per_chunk)
            settings = [f"gpu::{found.kind}", *kinds, steps, width, tiles.stages, str(found.without_nan).lower()]
            arguments = ", ".join([out.integer(found.keys.extent), *fetches, *self.scorers()])
            self.code.line(f"gpu::attention<{', '.join(map(str, settings))}>({arguments});")
            self.epilogue(width, 0, 0)
        return self.finished(product(counts), tile_bytes(found, tiles))
