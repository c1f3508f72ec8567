/* What emulated kernels ask of the emulator. */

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

namespace gpu {
enum Kind { tf32, float16, bfloat16, float64 };
}

namespace emulator {

/* One thread's share of a product. `a` is null if `a_tile` describes that operand. */
struct Product {
    gpu::Kind kind;
    f32 *sums;
    const u32 *a;
    u32 b[2];
    u64 a_tile, b_tile;
    i32 columns;
    bool transposed, add;
};

[[gnu::const]] i32 thread();
[[gnu::const]] i32 block();
[[gnu::const]] i32 blocks();
[[gnu::const]] char *shared();
u32 shared_address(const void *pointer);

void sync_warp();
void sync_block();
u32 shuffle_word(u32 word, i32 distance);
void check_atomic(void *place, i32 bytes);
void follow_previous_kernel();

void prefetch(const char *start, u32 bytes);
void start_copy(char *to, const void *from, i32 bytes, bool valid);
void commit_copies();
void await_copies(i32 pending);

[[gnu::const]] f32 from_float16(u16 bits);
[[gnu::const]] u16 rounded(gpu::Kind kind, f32 value);
void load_matrices(u32 *words, const char *row, bool transposed);
void warp_multiply(const Product &product);
void multiply_doubles(f64 *sums, f64 upper, f64 lower, f64 b);
void warpgroup_multiply(const Product &product);
void publish_tiles();
void publish_registers();
void commit_products();
void await_products(i32 pending);

void arrive_in_cluster();
void await_cluster();
void store_in_block(i32 rank, f32 *place, f32 first, f32 second);

} // namespace emulator
