/* All that generated kernels know of the GPU. It includes no header, so that it compiles quickly. */

typedef float f32;
typedef double f64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define UNROLL_A_LITTLE _Pragma("unroll 4")
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)

extern __shared__ __align__(1024) char shared_bytes[];

namespace gpu {

enum Kind { tf32, float16, bfloat16, float64 }; /* of the tensor cores' operands */

INLINE i32 thread() { return threadIdx.x; }
INLINE i32 block() { return blockIdx.x; }
INLINE i32 blocks() { return gridDim.x; }
INLINE char *shared() { return shared_bytes; }
INLINE u32 shared_address(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

INLINE void sync_warp() { __syncwarp(); }
INLINE void sync_block() { __syncthreads(); }
INLINE u32 shuffle_word(u32 word, i32 distance) { return __shfl_xor_sync(~0u, word, distance); }
/* For a value that a whole warp has, which the compiler then keeps in one register for all. */
INLINE u32 uniform(u32 word) { return __shfl_sync(~0u, word, 0); }
/* Keeps the compiler from working a value out again wherever it is used. */
INLINE void pin(i32 &value) { asm("" : "+r"(value)); }
INLINE void pin(i64 &value) { asm("" : "+l"(value)); }
INLINE u64 compare_and_swap(u64 *place, u64 expected, u64 value) { return atomicCAS(place, expected, value); }
INLINE u32 compare_and_swap(u32 *place, u32 expected, u32 value) { return atomicCAS(place, expected, value); }
template <class T> INLINE void add_atomically(T *place, T value) { atomicAdd(place, value); }

/* Starts bringing a multiple of 16 bytes into L2. Only sm_90 can start a kernel early enough for that to help. */
INLINE void prefetch(const char *start, u32 bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

/* A kernel may start while the one before it runs. Until it has called this, it may touch only constants. */
INLINE void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE f32 from_float16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

/* Two values rounded to the nearest float16 or bfloat16, as one word. */
template <Kind kind> INLINE u32 pair(f32 low, f32 high) {
    u32 word;
    if (kind == float16) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(low), "f"(high));
    return word;
}

INLINE f32 power_of_two(f32 exponent) {
    f32 value;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

/* Copies 4, 8 or 16 bytes into shared memory in the background. Unless `valid`, it reads nothing and writes zeros. */
template <i32 bytes> INLINE void start_copy(char *to, const void *from, bool valid) {
    const u32 place = shared_address(to), read = valid ? bytes : 0;
    if constexpr (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(read));
    else asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(place), "l"(from), "r"(read), "n"(bytes));
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/* Waits for this thread's copies, but for its latest `pending` commits. */
template <i32 pending> INLINE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory"); }

/* ldmatrix: each thread of a warp names a 16-byte row of one of four 8 x 8 matrices, and gets a word of each. */
template <bool transposed> INLINE void load_matrices(u32 (&words)[4], const char *row) {
#define LOAD(how)                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
                 : "r"(shared_address(row)) : "memory")
    if (transposed) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

/* mma: a warp adds the product of 16 x 8 words and 8 x 8 words to 16 x 8 sums, of which each thread holds 4. */
template <Kind kind> INLINE void warp_multiply(f32 *sums, const u32 (&a)[4], u32 b0, u32 b1) {
#define MULTIPLY(shape, type)                                                           \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                 \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if (kind == tf32) MULTIPLY("m16n8k8", "tf32");
    else if (kind == float16) MULTIPLY("m16n8k16", "f16");
    else MULTIPLY("m16n8k16", "bf16");
#undef MULTIPLY
}

/* The same for 16 x 4 and 4 x 8 float64 values. A thread has one from the upper 8 rows and one from the lower. */
INLINE void warp_multiply(f64 *sums, f64 upper, f64 lower, f64 b) {
#if __CUDA_ARCH__ >= 900
    asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3]) : "d"(upper), "d"(lower), "d"(b));
#else
    UNROLL for (i32 half = 0; half < 2; half++)
        asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+d"(sums[2 * half]), "+d"(sums[2 * half + 1]) : "d"(half ? lower : upper), "d"(b));
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define WARPGROUPS
/* wgmma: four warps start adding the product of 64 x 8 words and `columns` x 8 words to `sums`, or start setting them.
   A `u64` describes a tile in shared memory. The forms that a kernel uses are generated, one operand for each sum. */
template <Kind kind, i32 columns, bool transposed>
INLINE void warpgroup_multiply(f32 (&sums)[columns / 2], const u32 (&a)[4], u64 b, bool add);
template <Kind kind, i32 columns, bool transposed>
INLINE void warpgroup_multiply(f32 (&sums)[columns / 2], u64 a, u64 b, bool add);

/* Between writing shared memory and the barrier after which warpgroups multiply it. */
INLINE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
/* Between writing registers and multiplying with them. */
INLINE void publish_registers() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/* Waits for the warpgroup's products, but for its latest `pending` commits. */
template <i32 pending = 0, i32 count> INLINE void await_products(f32 (&sums)[count]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
    if (!pending) UNROLL for (i32 each = 0; each < count; each++) asm volatile("" : "+f"(sums[each])::"memory");
}
#else
INLINE void publish_tiles() {}
INLINE void publish_registers() {}
INLINE void commit_products() {}
template <i32 pending = 0, i32 count> INLINE void await_products(f32 (&)[count]) {}
#endif

/* The blocks of a cluster run together and reach each other's shared memory. These need sm_90. */
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
INLINE void await_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
INLINE void store_in_block(i32 rank, f32 *place, f32 first, f32 second) {
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; st.shared::cluster.v2.f32 [there], {%2, %3}; }"
                 ::"r"(shared_address(place)), "r"(rank), "f"(first), "f"(second) : "memory");
}

} // namespace gpu
