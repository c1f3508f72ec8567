/* What every generated kernel uses: vectors in memory, faults, and reductions within a team of threads. */

typedef u8 flag; /* 0 or 1 */

#define BITCAST(to, from, x) gpu::bits_as<to, from>(x)
#define FAIL(position, extent) gpu::fail(fault, node, position, extent)

#include "integers.h"

namespace gpu {

template <class To, class From> INLINE To bits_as(From value) {
    union { From before; To after; } both = {value};
    return both.after;
}

/* Neighbouring elements that move with one instruction. */
template <class T, i32 count> struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack { T at[count]; };
template <i32 count, class T> INLINE Pack<T, count> load(const T *from) { return *(const Pack<T, count> *)from; }
template <i32 count, class T> INLINE Pack<T, count> load(const T *from, bool valid) {
    Pack<T, count> loaded = {};
    if (valid) loaded = load<count>(from);
    return loaded;
}
template <i32 count, class T> INLINE void store(T *to, const Pack<T, count> &pack) { *(Pack<T, count> *)to = pack; }

/* The first blocks ask for a whole constant, so that it comes from memory while the previous kernel still runs. */
template <u32 bytes> INLINE void warm(const void *constant) {
    constexpr u32 piece = 16384, sharing = 64;
    const u32 start = piece * ((u32)thread() * (blocks() < sharing ? blocks() : sharing) + block());
    if (block() < sharing && start < bytes) prefetch((const char *)constant + start, bytes - start < piece ? bytes - start : piece);
}

/* `fault` holds a flag and the address of a report on the host, which only the first thread to fail writes. */
INLINE i64 fail(u64 *fault, i64 node, i64 position, i64 extent) {
    if (compare_and_swap(fault, (u64)0, (u64)1) == 0) {
        i64 *const report = (i64 *)fault[1];
        report[0] = node + 1, report[1] = position, report[2] = extent;
    }
    return 0;
}

template <i32 bytes> struct Word { u32 bits; };
template <> struct Word<8> { u64 bits; };

/* Combines a value into memory that other threads update too. */
template <class T, class Combiner> INLINE void update(T *place, T value, Combiner combined) {
    typedef decltype(Word<sizeof(T)>::bits) Bits;
    for (Bits seen = *(volatile Bits *)place;;) {
        const Bits expected = seen, wanted = bits_as<Bits>(combined(bits_as<T>(seen), value));
        if (wanted == expected || (seen = compare_and_swap((Bits *)place, expected, wanted)) == expected) return;
    }
}

template <class T> INLINE T shuffle(T value, i32 distance) {
    if constexpr (sizeof(T) == 8) {
        const u64 bits = bits_as<u64>(value);
        return bits_as<T>((u64)shuffle_word(bits >> 32, distance) << 32 | shuffle_word((u32)bits, distance));
    } else if constexpr (sizeof(T) == 4) {
        return bits_as<T>(shuffle_word(bits_as<u32>(value), distance));
    } else {
        return (T)shuffle_word(value, distance);
    }
}

/* A block holds `points` teams of `size` threads. If `across`, neighbouring threads belong to different teams. */
template <u32 size, u32 points, bool across> struct Team {
    static constexpr u32 apart = across ? points : 1, fitting = apart < 32 ? 32 / apart : 1;
    static constexpr u32 in_warp = size < fitting ? size : fitting, warps = size / in_warp;

    static INLINE u32 slot() { return across ? (u32)thread() % points : (u32)thread() / size; }
    static INLINE u32 member() { return across ? (u32)thread() / points : (u32)thread() % size; }
    static INLINE void sync() { warps == 1 ? sync_warp() : sync_block(); }

    /* Every thread of the block must call this. Each gets `first` combined with the values of the members before it. */
    template <class T, class Combiner> static INLINE T before(T first, T value, Combiner combined) {
        T *const values = (T *)shared() + slot();
        sync_block();
        values[member() * points] = value;
        sync_block();
        for (u32 other = 0; other < member(); other++) first = combined(first, values[other * points]);
        return first;
    }

    /* Every thread of the block must call this. Each gets its team's result. */
    template <class T, class Combiner> static INLINE T combine(T value, Combiner combined) {
        UNROLL for (u32 distance = 1; distance < in_warp; distance *= 2)
            value = combined(value, shuffle(value, apart * distance));
        if (warps > 1) {
            T *const partial = (T *)shared() + slot();
            sync_block();
            if (member() % in_warp == 0) partial[member() / in_warp * points] = value;
            sync_block();
            value = partial[0];
            UNROLL for (u32 warp = 1; warp < warps; warp++) value = combined(value, partial[warp * points]);
        }
        return value;
    }
};

} // namespace gpu
