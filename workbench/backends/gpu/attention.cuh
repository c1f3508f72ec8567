/* Attention for one tile of queries, a tile of keys at a time, with the softmax kept up to date as they pass. */

namespace gpu {

INLINE f32 infinity() { return bits_as<f32>(0x7f800000u); }
INLINE f32 exponential(f32 value) { return power_of_two(value * 1.44269504f); }

/* Starts the product of weights, as the sums of an earlier product hold them, and a tile of values.
   16-bit values lie as in memory, a key to a row. Float32 ones are transposed, the even keys of each 8 first. */
template <Kind kind, i32 keys, i32 width>
INLINE void mix(f32 (&mixed)[width / 2], const f32 (&weights)[keys / 2], const char *values, const char *corrections) {
    if constexpr (kind == tf32) {
        UNROLL for (i32 step = 0; step < keys / 8; step++) {
            const f32 *const own = weights + 4 * step;
            const u32 words[4] = {bits_as<u32>(own[0]), bits_as<u32>(own[2]), bits_as<u32>(own[1]), bits_as<u32>(own[3])};
            multiply_split<width>(mixed, words, values, corrections, step, step);
        }
    } else {
        constexpr i32 columns = width < 64 ? width : 64;
        u32 words[keys / 16][4];
        UNROLL for (i32 each = 0; each < keys / 4; each++)
            words[each / 4][each % 4] = pair<kind>(weights[2 * each], weights[2 * each + 1]);
        publish_registers();
        UNROLL for (i32 step = 0; step < keys / 16; step++)
            UNROLL for (i32 panel = 0; panel < width / columns; panel++)
                multiply<kind, columns, true>(*(f32(*)[columns / 2])(mixed + 32 * panel), words[step],
                                              values + panel * 128 * keys, step, step);
        commit_products();
    }
}

/* Parks the result. For each sum that a thread holds, `prepare(place, key)` loads what `score(place, product)` needs,
   while the tensor cores work. If `without_nan`, a row of weights that would be NaN is 0 instead. */
template <Kind kind, class Queries, class Keys, class Values, i32 depth_steps, i32 width, i32 stages, bool without_nan,
          class FetchQueries, class FetchKeys, class FetchValues, class Prepare, class Score>
INLINE void attention(idx length, FetchQueries fetch_queries, FetchKeys fetch_keys, FetchValues fetch_values,
                      Prepare prepare, Score score) {
    constexpr i32 keys = Keys::rows, slot_bytes = Keys::bytes + Values::bytes;
    const idx steps = (length + keys - 1) / keys;
    char *const queries = shared(), *const slots = queries + Queries::bytes, *const corrections = slots + stages * slot_bytes;
    const auto fetch = [&](idx step, char *tiles) INLINED {
        if (step < steps) fetch_keys(step, tiles), fetch_values(step, tiles + Keys::bytes);
        commit_copies();
    };
    const auto receive = [&](idx step, const char *tiles) INLINED {
        char *const corrected = corrections + (step & 1) * slot_bytes;
        await_copies<stages - 2>();
        if (kind == tf32 && step < steps) {
            Keys::correct(tiles, corrected);
            Values::correct(tiles + Keys::bytes, corrected + Keys::bytes);
        }
        publish_tiles();
    };

    follow_previous_kernel();
    fetch_queries(0, queries);
    ROLLED for (i32 step = 0; step < stages - 1; step++) fetch(step, slots + step * slot_bytes);
    receive(0, slots);
    sync_block();

    f32 results[width / 2] = {}, peaks[2] = {-infinity(), -infinity()}, totals[2] = {};
    i32 slot = 0, freed = (stages - 1) * slot_bytes;
    ROLLED for (idx step = 0; step < steps; step++) {
        const i32 next = slot_after<stages, slot_bytes>(slot);
        const char *const corrected = corrections + (step & 1) * slot_bytes;
        f32 weights[keys / 2] = {}, mixed[width / 2] = {}, fading[2];
        multiply_tiles<kind, Queries::rows, keys, depth_steps>(weights, queries, slots + slot, corrected, false);
        fetch(step + stages - 1, slots + freed);
        const idx start = keys * step + own_column(0), left = length - start; /* of this thread's keys */
        const bool is_whole = keys * (step + 1) <= length;
        /* `sync_warp` keeps the compiler from folding the last step's extra work into every step. */
        if (is_whole) {
            UNROLL for (i32 each = 0; each < keys / 2; each++) prepare(each, start + past_first_column(each));
        } else {
            UNROLL for (i32 each = 0; each < keys / 2; each++) prepare(each, index_min(start + past_first_column(each), length - 1));
            sync_warp();
        }
        await_products(weights);

        f32 scores[keys / 2];
        UNROLL for (i32 each = 0; each < keys / 2; each++) scores[each] = score(each, weights[each]);
        if (!is_whole) {
            sync_warp();
            UNROLL for (i32 each = 0; each < keys / 2; each++)
                if (past_first_column(each) >= left) scores[each] = -infinity();
        }
        UNROLL for (i32 half = 0; half < 2; half++) {
            f32 peak = peaks[half], total = 0.0f;
            UNROLL for (i32 each = 0; each < keys / 4; each++) peak = ::fmaxf(peak, scores[each / 2 * 4 + 2 * half + each % 2]);
            peak = ::fmaxf(peak, shuffle(peak, 1)), peak = ::fmaxf(peak, shuffle(peak, 2));
            const f32 origin = peak == -infinity() ? 0.0f : peak;
            UNROLL for (i32 each = 0; each < keys / 4; each++) {
                f32 &weight = scores[each / 2 * 4 + 2 * half + each % 2];
                total += weight = exponential(weight - origin);
            }
            fading[half] = exponential(peaks[half] - origin);
            totals[half] = ::fmaf(totals[half], fading[half], total), peaks[half] = peak;
        }

        mix<kind, keys, width>(mixed, scores, slots + slot + Keys::bytes, corrected + Keys::bytes);
        receive(step + 1, slots + next);
        await_products(mixed);
        UNROLL for (i32 each = 0; each < width / 2; each++) results[each] = ::fmaf(results[each], fading[each / 2 % 2], mixed[each]);
        sync_block();
        freed = slot, slot = next;
    }

    UNROLL for (i32 half = 0; half < 2; half++) {
        f32 total = totals[half] + shuffle(totals[half], 1);
        total += shuffle(total, 2);
        const f32 inverse = total == 0.0f && (without_nan || length == 0) ? 0.0f : 1.0f / total;
        UNROLL for (i32 each = 0; each < width / 4; each++) {
            f32 &result = results[each / 2 * 4 + 2 * half + each % 2];
            result = without_nan && total != total ? 0.0f : result * inverse;
        }
    }
    park<Queries::rows, width, 1>(results);
}

} // namespace gpu
