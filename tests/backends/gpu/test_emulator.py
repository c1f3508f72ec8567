"""The emulator itself: it computes as the hardware does, and it finds each kind of mistake."""

from importlib.util import find_spec

import numpy as np
import pytest
from emulation import KernelFault, emulated

from workbench.backends.gpu.device import Launch

pytestmark = pytest.mark.skipif(not find_spec("ziglang"), reason="the emulator needs the ziglang package")

BLOCKS, THREADS = 2, 128


def run(body, given=None, *, cluster=1, launches=1):
    """`x` is read and `y` is written. Thread `t` is number `i` of all."""
    source = f"""
    using namespace gpu;
    struct alignas(16) Four {{ f32 values[4]; }};
    KERNEL({THREADS}, 1) {f"CLUSTER({cluster})" * (cluster > 1)} probe(const f32 *x, f32 *y) {{
        const i32 t = thread(), i = block() * {THREADS} + t;
        f32 *tile = (f32 *)shared();
        {body}
    }}"""
    with emulated() as device:
        given = np.arange(BLOCKS * THREADS, dtype=np.float32) if given is None else given
        arrays = [device.upload(given), device.empty((BLOCKS, THREADS), np.float32)]
        arguments = np.array([device.address(array) for array in arrays])
        launch = Launch(device.load(device.build(source), "probe"), BLOCKS, THREADS, cluster, 9216, arguments)
        device.record([launch] * launches, timed=False).start(device.stream())
        return device.download(arrays[1])


NUMBERS = np.arange(BLOCKS * THREADS).reshape(BLOCKS, THREADS)
COPY = "start_copy<4>((char *)(tile + t), x + i, t % 2); commit_copies();"
PRODUCT = """
    f32 sums[4]; const u64 described = shared_address(tile) / 16 | 64ull << 32 | 1ull << 62;
    publish_registers(); warpgroup_multiply<tf32, 8, false>(sums, described, described, false); commit_products();"""
FILL = "for (i32 each = t; each < 2048; each += 128) tile[each] = 1;"
MEET = "arrive_in_cluster(); await_cluster();"
STORE = "if (t < 64) store_in_block(1 - block(), tile + 2 * t, x[i + t], x[i + t + 1]);"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("tile[t] = x[i]; sync_block(); y[i] = tile[127 - t];", NUMBERS[:, ::-1]),
        ("tile[t] = x[i]; sync_warp(); y[i] = tile[t ^ 1];", NUMBERS ^ 1),
        ("y[i] = 0; sync_block(); y[i ^ 64] = i;", NUMBERS ^ 64),
        ("y[i] = shuffle_word(i, 4);", NUMBERS ^ 4),
        ("y[i] = 1; if (t > 70) return; sync_block();", 1),
        ("y[i] = tile[t];", np.nan),
        ("", np.nan),
        (f"{COPY} await_copies<0>(); y[i] = tile[t];", NUMBERS * (NUMBERS % 2)),
        (f"{FILL} publish_tiles(); sync_block(); {PRODUCT} await_products(sums); y[i] = sums[3];", 8),
        (f"{MEET} {STORE} {MEET} y[i] = tile[t];", NUMBERS[::-1]),
    ],
)
def test_correct_kernels_run(body, expected):
    np.testing.assert_array_equal(run(body, cluster=2), np.broadcast_to(expected, NUMBERS.shape))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tile[t] = x[i]; y[i] = tile[127 - t];", "a race"),
        ("tile[t] = x[i]; sync_warp(); y[i] = tile[t ^ 32];", "a race"),
        ("tile[t] = x[i]; sync_block(); y[i] = tile[0]; if (t == 127) tile[0] = 1;", "was read by"),
        ("y[t] = block();", "different values to the same device memory"),
        ("y[i] = y[i ^ 1];", "a race: it reads device memory"),
        ("if (t % 2) sync_block(); else sync_warp();", "deadlock"),
        ("y[i] = x[i + 1];", "reads 4 bytes outside device memory"),
        ("y[i - 1] = 0;", "writes 4 bytes outside device memory"),
        ("tile[2304 - t] = 0;", "outside the 9216 of shared memory"),
        ("if (!i) *(Four *)y = *(const Four *)(x + 1);", "not aligned"),
        ("if (!i) *(Four *)(y + 1) = Four{};", "not aligned"),
        ("if (!i) { const Four four = *(const Four *)(x + 1); y[0] = four.values[1]; }", "not aligned"),
        ("((Four *)y)[i] = ((const Four *)x)[0];", "writes 16 bytes outside"),
        ("f32 few[4] = {}; y[i] = few[t];", "array of registers"),
        ("start_copy<16>(shared() + 16 * t, x + 1, true);", "source of a copy is not aligned"),
        (f"{COPY} await_copies<1>(); y[i] = tile[t];", "has not been awaited"),
        (f"{FILL} sync_block(); {PRODUCT} await_products(sums);", "no publish_tiles"),
        (f"{FILL} publish_tiles(); sync_block(); {PRODUCT} sync_block(); {FILL} await_products(sums);", "shared byte"),
        (f"{FILL} publish_tiles(); sync_block(); {PRODUCT} await_products<1>(sums);", "has not awaited"),
        ("prefetch((const char *)x, 2048);", "outside device memory"),
        ("prefetch((const char *)(x < y ? x : y), 4 * (x < y ? y - x : x - y) + 16);", "outside device memory"),
        (f"{STORE} {MEET}", "may not have started"),
        (f"{MEET} {STORE} y[i] = tile[t]; {MEET}", "a race"),
        ("y[i] = 0; follow_previous_kernel();", "before follow_previous_kernel"),
    ],
)
def test_mistakes_are_found(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body, cluster=2, launches=2)


def test_matrices_are_loaded_and_multiplied():
    random = np.random.default_rng(0)
    a, b = random.integers(-9, 9, (2, 16, 16)).astype(np.float16)
    body = """
        if (i >= 32) return;
        for (i32 each = t; each < 256; each += 32) tile[each] = x[each];
        sync_warp();
        u32 a[4], b[4];
        load_matrices<false>(a, shared() + t % 16 * 32 + t / 16 * 16);
        load_matrices<true>(b, shared() + 512 + t % 16 * 32 + t / 16 * 16);
        for (i32 half = 0; half < 2; half++) {
            f32 sums[4] = {};
            warp_multiply<float16>(sums, a, b[2 * half], b[2 * half + 1]);
            for (i32 c = 0; c < 4; c++) y[(t / 4 + c / 2 * 8) * 16 + half * 8 + t % 4 * 2 + c % 2] = sums[c];
        }"""
    np.testing.assert_array_equal(run(body, np.stack([a, b])).reshape(16, 16), a @ b)
