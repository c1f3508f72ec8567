"""Stages whose operands are contiguous along two different loops: square tiles are transposed in registers."""

from workbench.analysis.addressing import stride
from workbench.backends.cpu.vectors import VectorPrinter
from workbench.ir import Axis, DType, Int, Scalar, Stage
from workbench.ir.scalar import TRUE
from workbench.ir.simplify import substitute
from workbench.ir.types import BOOL


def _transposer(out: VectorPrinter, dtype: DType) -> str:
    """Interleaving the first half of the rows with the second, log2(lanes) times over, transposes them."""
    kind, lanes, half = out.vector_type(dtype), out.lanes, out.lanes // 2
    low, high = (", ".join(f"{start + k}, {start + k + lanes}" for k in range(half)) for start in (0, half))
    out.helpers[f"DEFINE_TRANSPOSE({kind}, {lanes}, ({low}), ({high}))"] = None
    return f"transpose_{kind}"


def emit_transposed(out: VectorPrinter, stage: Stage, row: Axis, limit: Int) -> None:
    """The loop along `row`, for one vector of the stage. What is contiguous along `row` instead goes through a tile."""

    def crosswise(position: Scalar, dtype: DType) -> bool:
        affine = position.integer is not None
        return affine and dtype != BOOL and stride(position, row) == 1 and stride(position, out.lane) not in (0, 1)

    def new_tile(name: str, dtype: DType) -> str:
        tile, partial = out.code.name(f"{name}_tile"), out.active is not None or limit % out.lanes != 0
        # The C compiler may assume anything of lanes that were never set, and they get mixed with the others.
        out.code.line(f"{out.vector_type(dtype)} {tile}[{out.lanes}]{' = {0}' * partial};")
        return tile

    def run_start(buffer: object, position: Scalar) -> str:
        return f"{out.names[buffer]} + {out.address(substitute(position, {row: 0}))} + {first}"

    reads = [load for load in stage.loads if load.guard is TRUE and crosswise(load.index[0], load.dtype)]
    first = out.code.name(f"{row.name}_first")
    with out.block(f"for (i64 {first} = 0; {first} < {out.integer(limit)}; {first} += {out.lanes})"):
        rows = out.declare("rows", "i64", f"index_min({out.integer(limit)} - {first}, {out.lanes})")
        tiles = {load: new_tile(load.data.name, load.dtype) for load in reads}
        for load, tile in tiles.items():
            with out.each_lane() as lane:
                start = run_start(load.data, load.index[0])
                out.code.line(f"{tile}[{lane}] = load_first_{out.vector_type(load.dtype)}({start}, {rows});")
            out.code.line(f"{_transposer(out, load.dtype)}({tile});")
        results = {
            store: new_tile(store.buffer.name, store.buffer.dtype)
            for store in stage.stores
            if crosswise(store.index[0], store.buffer.dtype)
        }
        place = Axis("(r)", out.lanes)
        with out.loop(place, rows):
            out.define(row, f"{first} + {out.names[place]}")
            out.names.update({load: f"{tile}[{out.names[place]}]" for load, tile in tiles.items()})
            for store in stage.stores:
                if store in results:
                    value = out.vector(store.value)
                    out.code.line(f"{results[store]}[{out.names[place]}] = {value};")
                else:
                    out.write(store)
        for store, tile in results.items():
            out.code.line(f"{_transposer(out, store.buffer.dtype)}({tile});")
            with out.each_lane() as lane:
                start = run_start(store.buffer, store.index[0])
                out.code.line(f"store_first_{out.vector_type(store.buffer.dtype)}({start}, {tile}[{lane}], {rows});")
