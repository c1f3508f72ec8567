/* What every generated kernel starts with. It includes no header, so that it compiles quickly. */

typedef float f32;
typedef double f64;
typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef i64 idx;
typedef u64 uidx;
typedef u8 flag; /* 0 or 1; a vector of flags has 32-bit lanes of 0 or -1 */

#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 64")
#define ROLLED _Pragma("GCC unroll 1") /* a register block leaves no registers for a second step */
#define BITCAST(to, from, x) ((union { from before; to after; }){x}.after)
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define FAIL(position, extent) return fault[0] = (position), fault[1] = (extent), 1

/* Hides where a pointer came from. clang would otherwise compute it again in the inner loop, divisions and all. */
INLINE const void *settled(const void *pointer) {
    __asm__("" : "+r"(pointer));
    return pointer;
}

INLINE const char *prefetch_run(const char *start, i64 bytes) {
    ROLLED for (i64 done = 0; done < bytes; done += 64) PREFETCH(start + done);
    return start + bytes;
}

#include "integers.h"

/* Masked accesses touch only the chosen lanes' memory. */
#if __has_builtin(__builtin_masked_load)
#define AS(T, N) T __attribute__((ext_vector_type(N)))
#define MASK_BITS(N, mask) __builtin_convertvector((AS(i32, N))mask, AS(_Bool, N))
#define MASKED_LOAD(T, N, result, from, mask) \
    result = (T##x##N)__builtin_masked_load(MASK_BITS(N, mask), from, (AS(T, N))result)
#define MASKED_STORE(T, N, to, value, mask) __builtin_masked_store(MASK_BITS(N, mask), (AS(T, N))value, to)
#else
#define MASKED_LOAD(T, N, result, from, mask) for (int l = 0; l < N; l++) if (mask[l]) result[l] = from[l]
#define MASKED_STORE(T, N, to, value, mask) for (int l = 0; l < N; l++) if (mask[l]) to[l] = value[l]
#endif

/* Writing past the cache spares reading the old contents first. Such writes must be fenced before others read them. */
#if defined(__x86_64__) && __has_builtin(__builtin_nontemporal_store)
#define STREAM(value, to) __builtin_nontemporal_store(value, to)
#define FENCE_STREAMS() __builtin_ia32_sfence()
#else
#define STREAM(value, to) *(to) = value
#define FENCE_STREAMS()
#endif

#define DEFINE_FLAGS(N, ...)                                                                    \
    typedef i32 flagx##N __attribute__((vector_size(4 * N)));                                   \
    INLINE flagx##N lanes_flagx##N(void) { return (flagx##N){__VA_ARGS__}; }                    \
    INLINE flagx##N first_flagx##N(i64 count) { return lanes_flagx##N() < (i32)index_min(count, N); } \
    INLINE int all_flagx##N(flagx##N flags, i64 count) {                                        \
        const flagx##N unmet = ~flags & first_flagx##N(count);                                  \
        i32 any = 0;                                                                            \
        for (int l = 0; l < N; l++) any |= unmet[l];                                            \
        return !any;                                                                            \
    }                                                                                           \
    INLINE flagx##N splat_flagx##N(flag x) { return (flagx##N){0} - (i32)x; }                   \
    INLINE flagx##N select_flagx##N(flagx##N mask, flagx##N a, flagx##N b) { return (mask & a) | (~mask & b); }

/* N lanes of T, whose bits fit the integer type Bits. */
#define DEFINE_VECTOR(T, N, Bits)                                                               \
    typedef T T##x##N __attribute__((vector_size(sizeof(T) * N)));                              \
    typedef T unaligned_##T##x##N __attribute__((vector_size(sizeof(T) * N), aligned(1)));      \
    INLINE T##x##N splat_##T##x##N(T x) { return x - (T##x##N){0}; }                            \
    INLINE T##x##N select_##T##x##N(flagx##N mask, T##x##N a, T##x##N b) {                      \
        typedef Bits bits __attribute__((vector_size(sizeof(T) * N)));                          \
        const bits wide = __builtin_convertvector(mask, bits);                                  \
        return (T##x##N)((wide & (bits)a) | (~wide & (bits)b));                                 \
    }                                                                                           \
    INLINE T##x##N load_##T##x##N(const T *from) { return *(const unaligned_##T##x##N *)from; } \
    INLINE void store_##T##x##N(T *to, T##x##N value) { *(unaligned_##T##x##N *)to = value; }   \
    INLINE void stream_##T##x##N(T *to, T##x##N value) {                                        \
        if ((u64)to % sizeof value) return store_##T##x##N(to, value);                          \
        STREAM(value, (T##x##N *)to);                                                           \
    }                                                                                           \
    INLINE T##x##N load_where_##T##x##N(const T *from, flagx##N mask) {                         \
        T##x##N result = {0};                                                                   \
        MASKED_LOAD(T, N, result, from, mask);                                                  \
        return result;                                                                          \
    }                                                                                           \
    INLINE T##x##N load_first_##T##x##N(const T *from, i64 count) {                             \
        if (__builtin_expect(count >= N, 1)) return load_##T##x##N(from);                       \
        return load_where_##T##x##N(from, first_flagx##N(count));                               \
    }                                                                                           \
    INLINE void store_first_##T##x##N(T *to, T##x##N value, i64 count) {                        \
        if (__builtin_expect(count >= N, 1)) return store_##T##x##N(to, value);                 \
        const flagx##N mask = first_flagx##N(count);                                            \
        MASKED_STORE(T, N, to, value, mask);                                                    \
    }

#define UNPARENTHESIZED(...) __VA_ARGS__
#define DEFINE_TRANSPOSE(V, N, low, high)                                                       \
    INLINE void transpose_##V(V *tile) {                                                        \
        UNROLL for (int round = 1; round < N; round *= 2) {                                     \
            V mixed[N];                                                                         \
            UNROLL for (int k = 0; k < N / 2; k++) {                                            \
                mixed[2 * k] = __builtin_shufflevector(tile[k], tile[k + N / 2], UNPARENTHESIZED low); \
                mixed[2 * k + 1] = __builtin_shufflevector(tile[k], tile[k + N / 2], UNPARENTHESIZED high); \
            }                                                                                   \
            UNROLL for (int k = 0; k < N; k++) tile[k] = mixed[k];                              \
        }                                                                                       \
    }

/* sum += the dot product within each 32-bit lane, where the CPU has instructions for it. */
#if defined(__AVX512VNNI__)
#define ADD_dot_i16(sum, a, b) __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define ADD_dot_u8_i8(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define ADD_dot_i16(sum, a, b) __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#define ADD_dot_u8_i8(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif defined(__AVX2__)
#define ADD_dot_i16(sum, a, b) __asm__("vpmaddwd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); sum += a
#endif
#if defined(__AVX512BF16__)
#define ADD_dot_bf16(sum, a, b) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif
