"""The forms of `wgmma`, which names each of its sums as an operand and so cannot be written once for all widths."""

_SHAPES = {"tf32": ("k8", "tf32"), "float16": ("k16", "f16"), "bfloat16": ("k16", "bf16")}


def warpgroup_multiply(kind: str, columns: int, *, in_registers: bool, transposed: bool = False) -> str:
    """A definition of what `hardware.cuh` declares. The left operand is `in_registers`, or in shared memory."""
    (depth, element), count = _SHAPES[kind], columns // 2
    given = [f'"r"(a[{word}])' for word in range(4)] if in_registers else ['"l"(a)']
    *left, right, add = (f"%{count + place}" for place in range(len(given) + 2))
    orientation = "" if kind == "tf32" else f"{'' if in_registers else ', 0'}, {int(transposed)}"
    sums = ", ".join(f"%{place}" for place in range(count))
    operands = f"{{{sums}}}, {'{' * in_registers}{', '.join(left)}{'}' * in_registers}, {right}"
    return f"""#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <> INLINE void gpu::warpgroup_multiply<gpu::{kind}, {columns}, {str(transposed).lower()}>(
        f32 (&sums)[{count}], {"const u32 (&a)[4]" if in_registers else "u64 a"}, u64 b, bool add) {{
    asm volatile("{{ .reg .pred p; setp.ne.b32 p, {add}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{columns}{depth}.f32.{element}.{element} "
        "{operands}, p, 1, 1{orientation}; }}"
        : {", ".join(f'"+f"(sums[{place}])' for place in range(count))}
        : {", ".join(given)}, "l"(b), "r"((u32)add));
}}
#endif"""


def forms_for(kind: str, columns: int, *, in_registers: bool) -> list[str]:
    """All that one product needs. A 16-bit one whose left operand is in registers has a transposed right one."""
    if kind == "float64":  # which only warps multiply
        return []
    if kind == "tf32":
        return [warpgroup_multiply(each, columns, in_registers=True) for each in ("tf32", "bfloat16")]
    width = min(columns, 64) if in_registers else columns
    return [warpgroup_multiply(kind, width, in_registers=in_registers, transposed=in_registers)]
