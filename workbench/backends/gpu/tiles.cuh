/* Tiles in shared memory, and their products on the tensor cores.

   A tile is panels of rows of 128 bytes, which are 8 chunks of 4 words. A word is one float32 or two 16-bit floats,
   and a chunk can also be two float64.
   Each warp holds 16 rows of sums, and each thread of it two of those rows, at 2 of every 8 columns.

   A float32 product is split. With a = a_hi + a_lo, where a_hi has the 11 bits of TF32,
       a b = a_hi b_hi + (a_lo b + a_hi b_lo).
   The first term is a TF32 product. The second is 2,000 times smaller, so bfloat16 will do for it, and it is the dot
   product of one word of each operand. Both formats have the range of float32, so nothing needs a scale. */

namespace gpu {

INLINE u32 lane() { return (u32)thread() % 32; }
INLINE u32 warp() { return (u32)thread() / 32; }
INLINE u32 own_row(i32 half) { return 16 * warp() + lane() / 4 + 8 * half; }
INLINE i32 past_first_column(i32 sum) { return sum / 4 * 8 + sum % 2; }
INLINE u32 own_column(i32 sum) { return past_first_column(sum) + lane() % 4 * 2; }

/* The stages take turns at so many slots of shared memory. */
template <i32 stages, i32 bytes> INLINE i32 slot_after(i32 slot) { return slot + bytes == stages * bytes ? 0 : slot + bytes; }

/* Eight rows of one chunk then lie in different banks. */
INLINE u32 swizzled(u32 row, u32 chunk) { return 128 * row + 16 * (chunk ^ row % 8); }

/* Beyond this bfloat16 overflows. An infinity or a NaN gets no correction, which would turn the one into the other. */
INLINE bool is_ordinary(f32 value) { return ::fabsf(value) < 3.38e38f; }

INLINE void split_left(f32 value, u32 &high, u32 &correction) {
    const u32 bits = bits_as<u32>(value), rounded = (bits + 0x1000) & ~0x1fffu;
    const u32 word = pair<bfloat16>(value - bits_as<f32>(rounded), bits_as<f32>(rounded));
    high = is_ordinary(value) ? rounded : bits, correction = is_ordinary(value) ? word : 0;
}

/* The tensor cores drop the low bits themselves, so the right operand's high part is the tile as it was copied. */
INLINE u32 correction_of_right(f32 value) {
    const u32 word = pair<bfloat16>(value, value - bits_as<f32>(bits_as<u32>(value) & ~0x1fffu));
    return is_ordinary(value) ? word : 0;
}

/* Which chunk a thread fills in each of its turns. Neighbouring threads go along a row, or else `down` the rows. */
template <u32 height, u32 panels, u32 threads, bool down> struct Tile {
    static constexpr i32 rows = height, turns = 8 * height * panels / threads, bytes = 128 * height * panels;

    static INLINE u32 row(u32 turn) {
        return down ? (thread() + threads * turn) % height : (u32)thread() / 8 + threads / 8 * turn % height;
    }
    static INLINE u32 chunk(u32 turn) {
        return down ? (thread() + threads * turn) / height : (u32)thread() % 8 + threads / 8 * turn / height * 8;
    }
    static INLINE u32 place(u32 turn) { return chunk(turn) / 8 * 128 * height + swizzled(row(turn), chunk(turn) % 8); }

    /* A thread reads only the chunks that it copied, so this needs no barrier. */
    static INLINE void correct(const char *tile, char *corrections) {
        Pack<f32, 4> values[turns];
        UNROLL for (i32 turn = 0; turn < turns; turn++) values[turn] = load<4>((const f32 *)(tile + place(turn)));
        UNROLL for (i32 turn = 0; turn < turns; turn++) {
            Pack<u32, 4> words;
            UNROLL for (i32 each = 0; each < 4; each++) words.at[each] = correction_of_right(values[turn].at[each]);
            store((u32 *)(corrections + place(turn)), words);
        }
    }
};

/* For wgmma: swizzled rows of 128 bytes, and 1,024 bytes from one group of eight to the next. */
INLINE u64 describe(const char *tile, u32 chunks) {
    return 0x40000040ull << 32 | ((shared_address(tile) & 0x3ffff) / 16 + 0x400000 + chunks);
}

/* A step is 8 words of each row of a panel, or if it is `transposed`, 16 rows. */
template <Kind kind, i32 columns, bool transposed>
INLINE void multiply(f32 (&sums)[columns / 2], const u32 (&left)[4], const char *panel, i32 step, bool add) {
#ifdef WARPGROUPS
    warpgroup_multiply<kind, columns, transposed>(sums, left, describe(panel, step * (transposed ? 128 : 2)), add);
#else
    UNROLL for (i32 each = 0; each < columns / 2; each++) sums[each] = add ? sums[each] : 0.0f;
    UNROLL for (i32 group = 0; group < columns / 16; group++) {
        const u32 place = transposed ? swizzled(16 * step + lane() % 16, 2 * group + lane() / 16)
                                     : swizzled(16 * group + lane() % 8 + lane() / 16 * 8, 2 * step + lane() / 8 % 2);
        u32 right[4];
        load_matrices<transposed>(right, panel + place);
        warp_multiply<kind>(sums + 8 * group, left, right[0], right[1]);
        warp_multiply<kind>(sums + 8 * group + 4, left, right[2], right[3]);
    }
#endif
}

/* One step of a float32 product whose left operand is in registers. */
template <i32 columns>
INLINE void multiply_split(f32 (&sums)[columns / 2], const u32 (&left)[4], const char *right, const char *corrections,
                           i32 step, bool add) {
    u32 high[4], correction[4];
    UNROLL for (i32 each = 0; each < 4; each++) split_left(bits_as<f32>(left[each]), high[each], correction[each]);
    const i32 panel = step / 4 * 128 * columns;
    publish_registers();
    multiply<bfloat16, columns, false>(sums, correction, corrections + panel, step % 4, add);
    publish_registers(); /* only products of one shape are ordered without it */
    multiply<tf32, columns, false>(sums, high, right + panel, step % 4, true);
    commit_products();
}

/* Starts the product of the first `steps` of two tiles, which `await_products` finishes. */
template <Kind kind, i32 rows, i32 columns, i32 steps>
INLINE void multiply_tiles(f32 (&sums)[columns / 2], const char *left, const char *right, const char *corrections,
                           bool add) {
#ifdef WARPGROUPS
    if constexpr (kind != tf32) {
        const u32 own = rows > 64 ? uniform(warp() / 4) * 64 * 8 : 0;
        publish_registers();
        UNROLL for (i32 step = 0; step < steps; step++)
            warpgroup_multiply<kind, columns, false>(sums, describe(left, own + step / 4 * 8 * rows + step % 4 * 2),
                                                     describe(right, step / 4 * 8 * columns + step % 4 * 2), add || step);
        return commit_products();
    } else
#endif
    {
        u32 words[steps][4];
        UNROLL for (i32 step = 0; step < steps; step++) {
            const u32 place = swizzled(16 * warp() + lane() % 16, step % 4 * 2 + lane() / 16);
            load_matrices<false>(words[step], left + step / 4 * 128 * rows + place);
        }
        UNROLL for (i32 step = 0; step < steps; step++) {
            if constexpr (kind == tf32) multiply_split<columns>(sums, words[step], right, corrections, step, add || step);
            else multiply<kind, columns, false>(sums, words[step], right + step / 4 * 128 * columns, step % 4, add || step);
        }
    }
}

/* A sum may take its terms in any order, so a thread uses both values of each chunk that it loads. */
template <i32 columns> INLINE void multiply_doubles(f64 (&sums)[columns / 2], const char *left, const char *right) {
    UNROLL for (i32 half = 0; half < 2; half++) {
        const auto pair_of = [&](const char *tile, u32 row) INLINED {
            return load<2>((const f64 *)(tile + swizzled(row, lane() % 4 * 2 + half)));
        };
        const auto upper = pair_of(left, own_row(0)), lower = pair_of(left, own_row(1));
        UNROLL for (i32 group = 0; group < columns / 8; group++) {
            const auto other = pair_of(right, 8 * group + lane() / 4);
            UNROLL for (i32 each = 0; each < 2; each++)
                warp_multiply(sums + 4 * group, upper.at[each], lower.at[each], other.at[each]);
        }
    }
}

template <Kind kind> struct Summed { typedef f32 Type; };
template <> struct Summed<float64> { typedef f64 Type; };

/* Leaves the sums at the start of shared memory, in rows of `columns` + 8, for the epilogue to read in any order.
   Each block of a cluster gets its share of the rows, from all `split` blocks in turn. */
template <i32 rows, i32 columns, i32 split, class Sum> INLINE void park(const Sum (&sums)[columns / 2]) {
    constexpr u32 share = rows / split;
    if constexpr (split > 1) arrive_in_cluster(), await_cluster();
    UNROLL for (i32 each = 0; each < columns / 2; each += 2) {
        const u32 row = own_row(each / 2 % 2);
        Sum *const place = (Sum *)shared() + ((u32)block() % split * share + row % share) * (columns + 8) + own_column(each);
        if constexpr (split > 1) store_in_block(row / share, place, sums[each], sums[each + 1]);
        else store(place, Pack<Sum, 2>{{sums[each], sums[each + 1]}});
    }
    if constexpr (split > 1) arrive_in_cluster(), await_cluster();
    else sync_block();
}

/* Parks one tile of a matrix product. `fetch(step, tile)` starts filling a tile with one panel of an operand, several
   steps ahead. A `constant` operand is fetched while the previous kernel still runs. */
template <Kind kind, class Left, class Right, i32 stages, i32 lag, i32 split, bool constant_left, bool constant_right,
          class FetchLeft, class FetchRight>
INLINE void product(idx all_steps, FetchLeft fetch_left, FetchRight fetch_right) {
    /* With a `lag`, a step's products run on past the barrier, and the tensor cores never pause. */
    constexpr i32 ahead = stages - 1 - lag;
    constexpr i32 columns = Right::rows, slot_bytes = Left::bytes + Right::bytes;
    /* The fence may wait for all of a thread's copies, so the newest start after it. */
    constexpr bool fetch_last = ahead > 1;
    const idx rank = (u32)block() % split, first = all_steps * rank / split, steps = all_steps * (rank + 1) / split - first;
    char *const lefts = shared(), *const rights = lefts + Left::bytes, *const corrections = lefts + stages * slot_bytes;
    const auto fetch = [&](idx step, i32 slot) INLINED {
        if (step < steps) fetch_left(first + step, lefts + slot), fetch_right(first + step, rights + slot);
        commit_copies();
    };

    ROLLED for (i32 step = 0; step < ahead && step < steps; step++) {
        if (constant_left) fetch_left(first + step, lefts + step * slot_bytes);
        if (constant_right) fetch_right(first + step, rights + step * slot_bytes);
    }
    follow_previous_kernel();
    ROLLED for (i32 step = 0; step < ahead; step++) {
        if (!constant_left && step < steps) fetch_left(first + step, lefts + step * slot_bytes);
        if (!constant_right && step < steps) fetch_right(first + step, rights + step * slot_bytes);
        commit_copies();
    }
    await_copies<ahead - 1>();
    if (kind == tf32 && steps) Right::correct(rights, corrections);
    publish_tiles();
    sync_block();

    typename Summed<kind>::Type sums[columns / 2] = {}, recent[columns / 2] = {};
    i32 slot = 0, freed = ahead * slot_bytes;
    ROLLED for (idx step = 0; step < steps; step++) {
        const i32 odd = step & 1, next = slot_after<stages, slot_bytes>(slot);
        if constexpr (kind == float64) multiply_doubles<columns>(recent, lefts + slot, rights + slot);
        else multiply_tiles<kind, Left::rows, columns, 4>(recent, lefts + slot, rights + slot,
                                                          corrections + odd * Right::bytes, kind != tf32 || odd);
        if (!fetch_last) fetch(step + ahead, freed);
        await_copies<ahead - 1 - fetch_last>();
        if (kind == tf32 && step + 1 < steps) Right::correct(rights + next, corrections + (1 - odd) * Right::bytes);
        if (kind != float64) publish_tiles();
        if (fetch_last) fetch(step + ahead, freed);
        if constexpr (kind != float64) await_products<lag>(recent);
        /* The tensor cores round a sum toward zero, so float32 sums stay there for two steps only. */
        if (kind == tf32 && (odd || step + 1 == steps))
            UNROLL for (i32 each = 0; each < columns / 2; each++) sums[each] += recent[each];
        sync_block();
        freed = slot_after<stages, slot_bytes>(freed), slot = next;
    }
    if constexpr (lag) await_products(recent), sync_block();
    if constexpr (kind == tf32) park<Left::rows, columns, split>(sums);
    else park<Left::rows, columns, split>(recent);
}

} // namespace gpu
