/* Threads as fibers, and their barriers. A warp runs as far ahead of the others as it can, so that races show. */

extern "C" {
int snprintf(char *, unsigned long, const char *, ...);
int vsnprintf(char *, unsigned long, const char *, __builtin_va_list);
void switch_stack(void **from, void *to);
}

#if defined(__x86_64__)
constexpr i32 saved_words = 8, return_word = 6;
asm(".text\n switch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");
#else
constexpr i32 saved_words = 20, return_word = 11;
#define EACH_SAVED(op)                                                                                   \
    op " x19, x20, [sp, 0]\n" op " x21, x22, [sp, 16]\n" op " x23, x24, [sp, 32]\n" op " x25, x26, [sp, 48]\n" \
    op " x27, x28, [sp, 64]\n" op " x29, x30, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
    op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
asm(".text\n switch_stack:\n sub sp, sp, 160\n" EACH_SAVED("stp")
    "mov x2, sp\n str x2, [x0]\n mov sp, x1\n" EACH_SAVED("ldp") "add sp, sp, 160\n ret\n");
#endif

namespace emulator {

constexpr i32 most_threads = 1024, most_blocks = 8, stack_bytes = 128 * 1024 + 320, most_shared_bytes = 228 * 1024;
constexpr u32 poison = ~0u; /* NaN in every floating-point type */

struct Allocation {
    u64 start, end, written;
};

/* As device.py fills it in. */
struct Launch {
    void (*entry)(const i64 *);
    const i64 *arguments;
    Allocation *allocations; /* in order of address */
    i64 allocation_count, blocks, threads, cluster, shared_bytes;
};

struct Block {
    i32 number, alive, waiting;
    u64 synced;
};

/* What all lanes of a warp do together. */
using Collective = void (*)(struct Thread *lanes);

struct Warp {
    i32 alive, waiting;
    Collective collective;
    u64 synced;
    i32 products, committed_products, earlier_products; /* started, and up to the last commit and the one before */
    bool registers_published;
};

struct Thread {
    enum { running, in_warp, in_block, in_cluster, exited } state;
    void *stack;
    i32 number, rank; /* in its block, and of its block in the cluster */
    void *operands;
    bool follows;
    i32 copies, landed_copies, commits, arrivals, departures;
    u64 published, arrived[4];
};

static Launch launch;
static Thread threads[most_blocks * most_threads], *self;
static Warp warps[most_blocks * most_threads / 32];
static Block cluster[most_blocks];
alignas(16) static char stacks[most_blocks * most_threads][stack_bytes];
static void *scheduler;
static char failure[400];
static u64 now = 1, cluster_started; /* a clock that ticks whenever threads synchronise */

static i32 index_of(const Thread *thread) { return thread - threads; }
static Warp &warp_of(const Thread *thread) { return warps[index_of(thread) / 32]; }
static void pause() { switch_stack(&self->stack, scheduler); }

[[noreturn]] static void fail(const char *format, ...) {
    __builtin_va_list values;
    __builtin_va_start(values, format);
    const i32 used = snprintf(failure, sizeof failure, "block %d, thread %d: ", block(), thread());
    vsnprintf(failure + used, sizeof failure - used, format, values);
    pause();
    __builtin_trap();
}

i32 thread() { return self->number; }
i32 block() { return cluster[self->rank].number; }
i32 blocks() { return launch.blocks; }
void follow_previous_kernel() { self->follows = true; }

static void release_warp_if_complete() {
    Warp &warp = warp_of(self);
    if (!warp.waiting || warp.waiting < warp.alive) return;
    Thread *lanes = threads + index_of(self) / 32 * 32;
    warp.collective(lanes);
    warp.waiting = 0;
    for (i32 lane = 0; lane < 32; lane++)
        if (lanes[lane].state == Thread::in_warp) lanes[lane].state = Thread::running;
}

static void release_block_if_complete() {
    Block &block = cluster[self->rank];
    if (!block.waiting || block.waiting < block.alive) return;
    block.waiting = 0, block.synced = ++now;
    for (Thread *each = threads + self->rank * most_threads, *end = each + launch.threads; each < end; each++)
        if (each->state == Thread::in_block) each->state = Thread::running;
}

static void together(Collective collective, const void *operands = nullptr) {
    Warp &warp = warp_of(self);
    if (warp.waiting++ && warp.collective != collective) fail("the lanes of a warp are in different warp instructions");
    warp.collective = collective, self->operands = (void *)operands, self->state = Thread::in_warp;
    release_warp_if_complete();
    pause();
}

void sync_warp() {
    together([](Thread *lanes) { warp_of(lanes).synced = ++now; });
}

void sync_block() {
    cluster[self->rank].waiting++, self->state = Thread::in_block;
    release_block_if_complete();
    pause();
}

u32 shuffle_word(u32 word, i32 distance) {
    struct Shuffle { u32 given; i32 distance; u32 got; } shuffle = {word, distance};
    if (distance < 0 || distance > 31) fail("a shuffle over %d lanes", distance);
    together([](Thread *lanes) {
        for (i32 lane = 0; lane < 32; lane++) {
            if (lanes[lane].state == Thread::exited) continue;
            Shuffle &mine = *(Shuffle *)lanes[lane].operands;
            const Thread &other = lanes[lane ^ mine.distance];
            mine.got = other.state == Thread::exited ? poison : ((Shuffle *)other.operands)->given;
        }
    }, &shuffle);
    return shuffle.got;
}

void arrive_in_cluster() {
    if (self->arrivals != self->departures) fail("it arrives at the cluster's barrier twice without waiting");
    self->arrived[++self->arrivals % 4] = ++now;
}

void await_cluster() {
    if (self->arrivals == self->departures) fail("it waits at the cluster's barrier without having arrived");
    self->state = Thread::in_cluster;
    pause();
    self->departures++;
}

template <class Visit> static void for_each_thread(Visit visit) {
    for (i32 rank = 0; rank < launch.cluster; rank++)
        for (i32 number = 0; number < launch.threads; number++) visit(threads[rank * most_threads + number]);
}

static void release_cluster() {
    i32 fewest = 1 << 30;
    for_each_thread([&](Thread &each) {
        if (each.state != Thread::exited && each.arrivals < fewest) fewest = each.arrivals;
    });
    for_each_thread([&](Thread &each) {
        if (each.state == Thread::in_cluster && each.arrivals <= fewest) each.state = Thread::running;
    });
}

static void thread_main() {
    launch.entry(launch.arguments);
    if (warp_of(self).products) fail("it exits with warpgroup products that it has not awaited");
    self->state = Thread::exited, warp_of(self).alive--, cluster[self->rank].alive--;
    release_warp_if_complete();
    release_block_if_complete();
    pause();
}

static void start_block(i32 rank, i32 number) {
    cluster[rank] = {number, (i32)launch.threads};
    for (i32 each = 0; each < (launch.threads + 31) / 32 * 32; each++) {
        Thread &thread = threads[rank * most_threads + each];
        void **stack = (void **)(stacks[index_of(&thread)] + stack_bytes) - saved_words;
        stack[return_word] = (void *)thread_main;
        thread = {each < launch.threads ? Thread::running : Thread::exited, stack, each, rank};
        if (each % 32 == 0) warp_of(&thread) = {};
        warp_of(&thread).alive += each < launch.threads;
    }
}

/* Until every lane waits for another warp. Whether any ran. */
static bool run_warp(Thread *lanes, bool backward) {
    for (i32 round = 0;; round++) {
        bool ran = false;
        for (i32 lane = 0; lane < 32 && !*failure; lane++) {
            self = lanes + (backward ? 31 - lane : lane);
            if (self->state == Thread::running) ran = true, switch_stack(&scheduler, self->stack);
        }
        if (!ran) return round > 0;
    }
}

static void run_cluster() {
    const i32 count = (launch.threads + 31) / 32;
    for (bool ran = true; ran;) {
        ran = false;
        release_cluster();
        for (i32 rank = 0; rank < launch.cluster; rank++) {
            const bool backward = cluster[rank].number % 2;
            for (i32 warp = 0; warp < count; warp++)
                ran |= run_warp(threads + rank * most_threads + 32 * (backward ? count - 1 - warp : warp), backward);
        }
    }
    for_each_thread([](Thread &each) {
        const char *groups[] = {"", "warp", "block", "cluster"};
        if (each.state == Thread::exited || *failure) return;
        snprintf(failure, sizeof failure, "block %d, thread %d: deadlock, as it waits for its %s",
                 cluster[each.rank].number, each.number, groups[each.state]);
    });
}

} // namespace emulator
