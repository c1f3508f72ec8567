/* ldmatrix, mma and wgmma, with the layouts of the PTX ISA. In each, lane 4g + t holds row g and word t. */

namespace emulator {

constexpr i32 most_columns = 256, most_products = 128;

/* One warp's 16 rows of a product. */
struct WarpProduct : Product {
    f32 *lane_sums[32];
    u32 a_words[16][8];
};

static WarpProduct started_products[most_blocks * most_threads / 32][most_products];

f32 from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

u16 rounded(gpu::Kind kind, f32 value) {
    if (value != value) return 0x7fff;
    if (kind == gpu::float16) return __builtin_bit_cast(u16, (_Float16)value);
    const u32 bits = __builtin_bit_cast(u32, value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static void check_whole(Thread *lanes) {
    if (warp_of(lanes).alive != 32) fail("a matrix instruction needs all 32 lanes of the warp");
}

void load_matrices(u32 *words, const char *row, bool transposed) {
    const struct Load { u32 *words; const u16 *row; bool transposed; } load = {words, (const u16 *)row, transposed};
    check_aligned(row, 16, "a row of a matrix");
    touch_shared(self->rank, shared_offset(row, 16), 16, reading_as_warp);
    together([](Thread *lanes) {
        check_whole(lanes);
        const auto of = [&](i32 lane) { return (const Load *)lanes[lane].operands; };
        for (i32 lane = 0; lane < 32; lane++)
            for (i32 matrix = 0, g = lane / 4, t = lane % 4; matrix < 4; matrix++) {
                const auto element = [&](i32 column) -> u32 {
                    return of(0)->transposed ? of(8 * matrix + column)->row[g] : of(8 * matrix + g)->row[column];
                };
                of(lane)->words[matrix] = element(2 * t) | element(2 * t + 1) << 16;
            }
    }, &load);
}

/* Element `k` of a row of 8 words. */
static f32 element_of(const u32 *words, i32 k, gpu::Kind kind) {
    if (kind == gpu::tf32) return __builtin_bit_cast(f32, words[k] & ~0x1fffu);
    const u16 bits = words[k / 2] >> 16 * (k % 2);
    return kind == gpu::float16 ? from_float16(bits) : __builtin_bit_cast(f32, (u32)bits << 16);
}

/* The ISA leaves the rounding open. The hardware is known to truncate, which makes long sums drift. */
static f32 toward_zero(f64 exact) {
    const f32 nearest = exact;
    const bool is_beyond = __builtin_fabs(nearest) > __builtin_fabs(exact) && !__builtin_isinf(nearest);
    return __builtin_bit_cast(f32, __builtin_bit_cast(u32, nearest) - is_beyond);
}

static void multiply(const WarpProduct &product, const u32 (*b_words)[8]) {
    const i32 depth = product.kind == gpu::tf32 ? 8 : 16;
    f64 a[16][16];
    for (i32 k = 0; k < depth; k++)
        for (i32 row = 0; row < 16; row++) a[k][row] = element_of(product.a_words[row], k, product.kind);
    for (i32 column = 0; column < product.columns; column++) {
        f64 exact[16] = {};
        for (i32 k = 0; k < depth; k++) {
            const f64 b = element_of(b_words[column], k, product.kind);
            for (i32 row = 0; row < 16; row++) exact[row] += a[k][row] * b;
        }
        for (i32 row = 0; row < 16; row++) {
            f32 &sum = product.lane_sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
            sum = toward_zero(product.add ? exact[row] + sum : exact[row]);
        }
    }
}

static const Product &share_of(const Thread &lane) { return *(const Product *)lane.operands; }

static void gather(WarpProduct &product, Thread *lanes) {
    check_whole(lanes);
    (Product &)product = share_of(*lanes);
    for (i32 lane = 0; lane < 32; lane++) {
        const Product &share = share_of(lanes[lane]);
        if (share.a_tile != product.a_tile || share.b_tile != product.b_tile || share.add != product.add)
            fail("the lanes of a warp give different descriptors to one product");
        product.lane_sums[lane] = share.sums;
        for (i32 word = 0; word < 4 && share.a; word++)
            product.a_words[lane / 4 + word % 2 * 8][lane % 4 + word / 2 * 4] = share.a[word];
    }
}

void warp_multiply(const Product &share) {
    together([](Thread *lanes) {
        WarpProduct product;
        u32 b_words[8][8];
        gather(product, lanes);
        for (i32 lane = 0; lane < 32; lane++)
            for (i32 word = 0; word < 2; word++) b_words[lane / 4][lane % 4 + 4 * word] = share_of(lanes[lane]).b[word];
        multiply(product, b_words);
    }, &share);
}

void multiply_doubles(f64 *sums, f64 upper, f64 lower, f64 b) {
    const struct Share { f64 *sums, a[2], b; } share = {sums, {upper, lower}, b};
    together([](Thread *lanes) {
        check_whole(lanes);
        const auto of = [&](i32 lane) { return (const Share *)lanes[lane].operands; };
        for (i32 lane = 0; lane < 32; lane++)
            for (i32 sum = 0; sum < 4; sum++)
                for (i32 k = 0, row = lane / 4, column = lane % 4 * 2 + sum % 2; k < 4; k++)
                    of(lane)->sums[sum] += of(4 * row + k)->a[sum / 2] * of(4 * column + k)->b;
    }, &share);
}

/* A matrix descriptor. Its fields count 16 bytes. */
struct Tile {
    u64 start : 14, : 2, leading : 14, : 2, stride : 14, : 3, base_offset : 3, : 10, swizzle : 2;

    const void *chunk(u32 chunks) const {
        const u32 address = 16 * (start + chunks);
        const char *place = shared() + (i64)(address ^ (address >> 7 & 7) << 4) - shared_base;
        touch_shared(self->rank, shared_offset(place, 16), 16, reading_as_tile);
        return place;
    }
};

static void read_tile(u64 descriptor, bool transposed, i32 first, i32 count, u32 (*words)[8]) {
    const Tile tile = __builtin_bit_cast(Tile, descriptor);
    if (tile.swizzle != 1 || tile.base_offset || descriptor & 0x3ff1c000c000c000)
        fail("the descriptor %llx is not that of a tile with the 128-byte swizzle", descriptor);
    if (tile.start % 64 > (transposed ? 7 : 6) || tile.stride % 64)
        fail("the descriptor %llx does not keep to the swizzle's pattern of 1024 bytes", descriptor);
    if (!transposed) {
        for (i32 row = first; row < first + count; row++)
            for (i32 half = 0; half < 2; half++)
                __builtin_memcpy(words[row - first] + 4 * half, tile.chunk(row / 8 * tile.stride + row % 8 * 8 + half), 16);
        return;
    }
    for (i32 k = 0; k < 16; k++)
        for (i32 row = 0; row < count; row += 8) {
            const void *chunk = tile.chunk(row / 64 * tile.leading + row % 64 / 8 + k / 8 * tile.stride + k % 8 * 8);
            for (i32 each = 0; each < 8; each++) ((u16 *)words[row + each])[k] = ((const u16 *)chunk)[each];
        }
}

static void read_operands(WarpProduct &product, u32 (*b_words)[8]) {
    if (!product.a) read_tile(product.a_tile, false, self->number / 32 % 4 * 16, 16, product.a_words);
    read_tile(product.b_tile, product.transposed, 0, product.columns, b_words);
}

/* The hardware may read the tiles at any time until the product is awaited, so they are read at both ends. */
void warpgroup_multiply(const Product &share) {
    together([](Thread *lanes) {
        Warp &warp = warp_of(lanes);
        if (self->number / 128 >= launch.threads / 128) fail("a warpgroup needs four warps");
        if (!warp.registers_published) fail("a warpgroup multiplies with no publish_registers since it last waited");
        if (warp.products == most_products) fail("too many products are in flight for the emulator");
        WarpProduct &product = started_products[&warp - warps][warp.products++];
        u32 b_words[most_columns][8];
        gather(product, lanes);
        read_operands(product, b_words);
    }, &share);
}

void publish_tiles() { self->published = ++now; }

void publish_registers() {
    together([](Thread *lanes) { warp_of(lanes).registers_published = true; });
}

void commit_products() {
    together([](Thread *lanes) {
        Warp &warp = warp_of(lanes);
        warp.earlier_products = warp.committed_products, warp.committed_products = warp.products;
    });
}

void await_products(i32 pending) {
    if (pending > 1) fail("too many commits of products are pending for the emulator");
    together([](Thread *lanes) {
        Warp &warp = warp_of(lanes);
        WarpProduct *const started = started_products[&warp - warps];
        if (warp.committed_products != warp.products) fail("a warpgroup awaits products that it has not committed");
        const i32 finished = *(const i32 *)lanes->operands ? warp.earlier_products : warp.products;
        for (i32 each = 0; each < finished; each++) {
            u32 b_words[most_columns][8];
            read_operands(started[each], b_words);
            multiply(started[each], b_words);
        }
        for (i32 each = finished; each < warp.products; each++) started[each - finished] = started[each];
        if (finished) warp.registers_published = false;
        warp.committed_products = warp.products -= finished, warp.earlier_products = 0;
    }, &pending);
}

} // namespace emulator
