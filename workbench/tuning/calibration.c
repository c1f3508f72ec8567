/* The two ceilings of the roofline. Each function is run on every core at once. */

typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

/* 12 independent multiply-adds a step, which is enough to fill two units that take up to 6 cycles each. */
float multiply_add(long steps, float factor) {
    vector sums[12];
    for (int k = 0; k < 12; k++) sums[k] = (vector){0} + (float)k;
    const vector scale = (vector){0} + factor;
    for (long step = 0; step < steps; step++) {
#pragma GCC unroll 12
        for (int k = 0; k < 12; k++) sums[k] = sums[k] * scale + scale;
    }
    for (int k = 1; k < 12; k++) sums[0] += sums[k];
    return sums[0][0];
}

/* Reads four streams at once, as one alone does not keep the memory system busy. */
float read_memory(const vector *memory, long bytes, long passes) {
    const long quarter = bytes / sizeof(vector) / 4;
    vector sums[4] = {0};
    for (long pass = 0; pass < passes; pass++)
        for (long place = 0; place < quarter; place++) {
#pragma GCC unroll 4
            for (int k = 0; k < 4; k++) sums[k] += memory[k * quarter + place];
        }
    const vector sum = sums[0] + sums[1] + sums[2] + sums[3];
    float total = 0;
    for (unsigned lane = 0; lane < sizeof(vector) / sizeof(float); lane++) total += sum[lane];
    return total;
}

/* The same for each dot-product instruction that the CPU has. `prelude.h` comes before this file. */
typedef i32 words __attribute__((vector_size(VECTOR_BYTES)));
#define DEFINE_DOT_LOOP(name)                                                      \
    i32 name(long steps) {                                                         \
        words sums[12], factor = (words){0} + (i32)steps;                          \
        for (int k = 0; k < 12; k++) sums[k] = factor + k;                         \
        for (long step = 0; step < steps; step++)                                  \
            UNROLL for (int k = 0; k < 12; k++) {                                  \
                __asm__ volatile("" : "+v"(factor)); /* or products are merged */  \
                words left = factor;                                               \
                ADD_##name(sums[k], left, factor);                                 \
            }                                                                      \
        for (int k = 1; k < 12; k++) sums[0] += sums[k];                           \
        return sums[0][0];                                                         \
    }
#ifdef ADD_dot_i16
DEFINE_DOT_LOOP(dot_i16)
#endif
#ifdef ADD_dot_u8_i8
DEFINE_DOT_LOOP(dot_u8_i8)
#endif
#ifdef ADD_dot_bf16
DEFINE_DOT_LOOP(dot_bf16)
#endif
