/* Stands in for hardware.cuh. It follows interface.h, and CAPABILITY is that of the emulated GPU. */

#define INLINE inline
#define INLINED
#define UNROLL
#define ROLLED
#define UNROLL_A_LITTLE
#define KERNEL(threads, resident) static void
#define CLUSTER(blocks)

#define UNARY(name) f32 name##f(f32); f64 name(f64);
#define BINARY(name) f32 name##f(f32, f32); f64 name(f64, f64);
extern "C" {
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(cbrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(erf) UNARY(erfc) UNARY(fabs)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(nearbyint) UNARY(round)
BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(copysign) BINARY(atan2) BINARY(hypot) BINARY(nextafter)
f32 fmaf(f32, f32, f32);
f64 fma(f64, f64, f64);
f32 ldexpf(f32, i32);
f64 ldexp(f64, i32);
}
#undef UNARY
#undef BINARY

namespace gpu {

using emulator::thread, emulator::block, emulator::blocks, emulator::shared, emulator::shared_address;
using emulator::sync_warp, emulator::sync_block, emulator::shuffle_word, emulator::follow_previous_kernel;
using emulator::from_float16, emulator::commit_copies;

template <class T> [[gnu::no_sanitize("kernel-address")]] INLINE T swapped_if(T *place, T expected, T value) {
    emulator::check_atomic(place, sizeof(T));
    const T found = *place;
    if (found == expected) *place = value;
    return found;
}
INLINE u64 compare_and_swap(u64 *place, u64 expected, u64 value) { return swapped_if(place, expected, value); }
INLINE u32 compare_and_swap(u32 *place, u32 expected, u32 value) { return swapped_if(place, expected, value); }
template <class T> [[gnu::no_sanitize("kernel-address")]] INLINE void add_atomically(T *place, T value) {
    static_assert(sizeof(T) >= 4 && !__is_same(T, i64), "CUDA has no atomicAdd for this type");
    emulator::check_atomic(place, sizeof(T));
    *place += value;
}
INLINE u32 uniform(u32 word) { return word; }
INLINE void pin(i32 &) {}
INLINE void pin(i64 &) {}
using emulator::prefetch;

template <Kind kind> INLINE u32 pair(f32 low, f32 high) {
    return emulator::rounded(kind, low) | (u32)emulator::rounded(kind, high) << 16;
}
INLINE f32 power_of_two(f32 exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

template <i32 bytes> INLINE void start_copy(char *to, const void *from, bool valid) {
    static_assert(bytes == 4 || bytes == 8 || bytes == 16);
    emulator::start_copy(to, from, bytes, valid);
}
template <i32 pending> INLINE void await_copies() {
    static_assert(pending >= 0);
    emulator::await_copies(pending);
}

template <bool transposed> INLINE void load_matrices(u32 (&words)[4], const char *row) {
    emulator::load_matrices(words, row, transposed);
}
template <Kind kind> INLINE void warp_multiply(f32 *sums, const u32 (&a)[4], u32 b0, u32 b1) {
    emulator::warp_multiply({kind, sums, a, {b0, b1}, 0, 0, 8, false, true});
}
INLINE void warp_multiply(f64 *sums, f64 upper, f64 lower, f64 b) { emulator::multiply_doubles(sums, upper, lower, b); }

#if CAPABILITY == 90
#define WARPGROUPS
template <Kind kind, i32 columns, bool transposed>
constexpr bool has_wgmma = columns % 8 == 0 && columns <= 256 && !(transposed && kind == tf32);

template <Kind kind, i32 columns, bool transposed>
INLINE void warpgroup_multiply(f32 (&sums)[columns / 2], const u32 (&a)[4], u64 b, bool add) {
    static_assert(has_wgmma<kind, columns, transposed>);
    emulator::warpgroup_multiply({kind, sums, a, {}, 0, b, columns, transposed, add});
}
template <Kind kind, i32 columns, bool transposed>
INLINE void warpgroup_multiply(f32 (&sums)[columns / 2], u64 a, u64 b, bool add) {
    static_assert(has_wgmma<kind, columns, transposed>);
    emulator::warpgroup_multiply({kind, sums, nullptr, {}, a, b, columns, transposed, add});
}
using emulator::publish_tiles, emulator::publish_registers, emulator::commit_products;
template <i32 pending = 0, i32 count> INLINE void await_products(f32 (&)[count]) { emulator::await_products(pending); }
#else
INLINE void publish_tiles() {}
INLINE void publish_registers() {}
INLINE void commit_products() {}
template <i32 pending = 0, i32 count> INLINE void await_products(f32 (&)[count]) {}
#endif

using emulator::arrive_in_cluster, emulator::await_cluster, emulator::store_in_block;

} // namespace gpu

namespace emulator {

template <class... Parameters> constexpr i32 parameter_count(void (*)(Parameters...)) { return sizeof...(Parameters); }

template <class, i32... places> struct Caller {
    template <class... Parameters>
    [[gnu::no_sanitize("kernel-address")]] static void call(void (*kernel)(Parameters...), const i64 *arguments) {
        kernel((Parameters)arguments[places]...);
    }
};

/* The sanitizer misses the alignment of a struct that is copied whole, so device.py routes casts through this. */
template <class T> struct Aligned {
    T *pointer;
    explicit Aligned(const void *given) : pointer((T *)__builtin_assume_aligned(given, alignof(T))) {}
    explicit operator T *() const { return pointer; }
};

} // namespace emulator

#define EXPORT(kernel)                                                                  \
    extern "C" const i32 kernel##_parameters = emulator::parameter_count(kernel);       \
    extern "C" void kernel##_entry(const i64 *arguments) {                              \
        __make_integer_seq<emulator::Caller, i32, kernel##_parameters>::call(kernel, arguments); \
    }
