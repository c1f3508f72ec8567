/* Checks each load and store of a kernel, which the compiler's sanitizers report: their bounds, and races. */

extern "C" int dladdr(const void *, void *(&found)[4]);

namespace emulator {

constexpr u32 shared_base = 1024; /* the hardware reserves what is below */
constexpr i32 most_copies = 512, most_commits = 16, remembered_addresses = 1 << 18;

struct Touch {
    u64 time : 48, thread : 14;
    u64 in_flight : 1; /* a copy that has not been awaited */
    u64 whole_warp : 1;
};

/* Of a byte in shared memory. Two readers are enough to tell that it was not only the next writer's own warp. */
struct History {
    Touch write, reads[2];
};

/* Device memory has too many addresses to remember them all, so each evicts an earlier one. */
struct Visited {
    const char *place;
    Touch write, read;
};

struct Rewrite {
    const char *place;
    u64 bytes;
    char before[4];
};

struct Copy {
    i32 offset, bytes;
    char data[16];
};

struct Copies {
    i32 committed[most_commits];
    Copy started[most_copies];
};

enum Access { reading, reading_as_warp, reading_as_tile, writing, starting_copy, landing_copy };

alignas(1024) static char shared_memory[most_blocks][most_shared_bytes];
static History histories[most_blocks][most_shared_bytes];
static Copies copies[most_blocks * most_threads];
static Visited visited[remembered_addresses];
static Rewrite rewrites[remembered_addresses];
static u64 rewrite_count, launch_started;
static bool follows_a_writer;
static bool has_atomics; /* such a kernel orders its accesses to device memory itself, or is reporting a fault */

char *shared() { return shared_memory[self->rank]; }

static bool is_near_shared(const void *pointer) {
    return (u64)pointer - (u64)shared_memory + 4096 < sizeof shared_memory + 4096;
}

u32 shared_address(const void *pointer) {
    if (!is_near_shared(pointer)) fail("an address is not in shared memory");
    return (const char *)pointer - shared() + shared_base;
}

static void check_aligned(const void *pointer, i32 bytes, const char *what) {
    if ((u64)pointer % bytes) fail("%s is not aligned to %d bytes", what, bytes);
}

static i32 shared_offset(const void *pointer, i64 bytes) {
    const i64 offset = (const char *)pointer - shared();
    if (offset < 0 || offset + bytes > launch.shared_bytes)
        fail("%lld bytes at %lld are outside the %lld of shared memory", bytes, offset, launch.shared_bytes);
    return offset;
}

static bool happened_before(Touch touch) {
    const Thread &other = threads[touch.thread];
    if (touch.time < cluster_started || (&other == self && !touch.whole_warp)) return true;
    if (other.rank == self->rank && touch.time < cluster[self->rank].synced) return true;
    if (&warp_of(&other) == &warp_of(self) && (touch.whole_warp || touch.time < warp_of(self).synced)) return true;
    return self->departures && (other.arrivals < self->departures || touch.time < other.arrived[self->departures % 4]);
}

static void check_order(Touch earlier, const char *done, i32 offset) {
    if (!happened_before(earlier))
        fail("a race: shared byte %d was %s by thread %d, with no barrier since", offset, done,
             threads[earlier.thread].number);
}

static void record(History &history, Access access, i32 offset) {
    const Touch written = history.write;
    const Touch touch = {now, (u64)index_of(self), access == starting_copy,
                         access == reading_as_warp || access == reading_as_tile};
    if (written.time >= cluster_started && access != landing_copy) {
        if (written.in_flight) fail("shared byte %d is the target of a copy that has not been awaited", offset);
        check_order(written, "written", offset);
        if (access == reading_as_tile && threads[written.thread].published <= written.time && self->published <= written.time)
            fail("a warpgroup reads shared byte %d, which was written with no publish_tiles since", offset);
    }
    if (access >= writing) {
        for (Touch read : history.reads) check_order(read, "read", offset);
        history = {touch};
        return;
    }
    const Touch last = history.reads[0];
    if (!happened_before(last) && (last.thread / 32 != touch.thread / 32 || happened_before(history.reads[1])))
        history.reads[1] = last;
    history.reads[0] = touch;
}

static void touch_shared(i32 rank, i32 offset, i32 bytes, Access access) {
    History *history = histories[rank] + offset;
    for (i32 first = 0, next; first < bytes; first = next) {
        const History before = history[first];
        record(history[first], access, offset + first);
        const History after = history[first];
        for (next = first + 1; next < bytes && !__builtin_memcmp(history + next, &before, sizeof before); next++)
            history[next] = after;
    }
}

/* Overlapping tiles write the same values twice, which is harmless. A store is reported before it happens. */
static void check_rewrites() {
    for (; rewrite_count; rewrite_count--) {
        const Rewrite &each = rewrites[rewrite_count - 1];
        if (__builtin_memcmp(each.place, each.before, each.bytes) && !*failure)
            snprintf(failure, sizeof failure, "a race: threads write different values to the same device memory");
    }
}

static void visit(const char *place, u64 bytes, bool write) {
    const auto races = [](Touch earlier) {
        return earlier.time >= launch_started && (earlier.time < cluster_started || !happened_before(earlier));
    };
    Visited &last = visited[((u64)place / 4 + (u64)place % 4 * 65537) % remembered_addresses];
    if (last.place != place) last = {place};
    if (races(write ? last.read : last.write))
        fail("a race: it %s device memory that another thread has %s", write ? "writes" : "reads",
             write ? "read" : "written");
    if (races(last.write) && rewrite_count < remembered_addresses)
        __builtin_memcpy((rewrites[rewrite_count++] = {place, bytes}).before, place, bytes);
    if (write || !races(last.read)) (write ? last.write : last.read) = {now, (u64)index_of(self)};
}

/* The one array that holds all these bytes, or none if they are in a table of the kernel's own. */
static Allocation *holder(const void *pointer, u64 bytes, bool write) {
    const u64 address = (u64)pointer;
    i64 low = -1, high = launch.allocation_count;
    while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        (launch.allocations[middle].start <= address ? low : high) = middle;
    }
    const char *verb = write ? "writes" : "reads";
    if (low >= 0 && address + bytes <= launch.allocations[low].end) {
        Allocation &allocation = launch.allocations[low];
        if (!self->follows && follows_a_writer && (write || allocation.written))
            fail("it %s device memory before follow_previous_kernel", verb);
        allocation.written |= write;
        return &allocation;
    }
    void *found[4], *own[4];
    if (!write && dladdr(pointer, found) && dladdr((void *)launch.entry, own) && found[1] == own[1]) return nullptr;
    if (low < 0) fail("it %s %lld bytes outside device memory, at %p", verb, bytes, pointer);
    const Allocation &near = launch.allocations[low];
    fail("it %s %lld bytes outside device memory, at %lld in an array of %lld", verb, bytes, address - near.start,
         near.end - near.start);
}

static void touch_global(const void *pointer, u64 bytes, bool write) {
    if (!holder(pointer, bytes, write)) return;
    for (u64 offset = 0; offset < bytes && !has_atomics; offset += 4)
        visit((const char *)pointer + offset, bytes - offset < 4 ? bytes - offset : 4, write);
}

static inline void touch(const void *pointer, u64 bytes, bool write) {
    if ((u64)pointer - (u64)stacks < sizeof stacks || !bytes) return;
    if (is_near_shared(pointer)) touch_shared(self->rank, shared_offset(pointer, bytes), bytes, write ? writing : reading);
    else touch_global(pointer, bytes, write);
}

void check_atomic(void *place, i32 bytes) {
    check_aligned(place, bytes, "an atomic operation");
    has_atomics = true;
    if (is_near_shared(place)) shared_offset(place, bytes);
    else touch_global(place, bytes, true);
}

void prefetch(const char *start, u32 bytes) {
    check_aligned(start, 16, "the start of a prefetch"), check_aligned(start + bytes, 16, "the end of a prefetch");
    holder(start, bytes, false);
}

void start_copy(char *to, const void *from, i32 bytes, bool valid) {
    if (self->copies - self->landed_copies == most_copies) fail("too many copies are in flight for the emulator");
    Copy &copy = copies[index_of(self)].started[self->copies++ % most_copies] = {shared_offset(to, bytes), bytes};
    check_aligned(to, bytes, "the target of a copy");
    touch_shared(self->rank, copy.offset, bytes, starting_copy);
    check_aligned(from, bytes, "the source of a copy");
    if (!valid) return;
    touch_global(from, bytes, false);
    __builtin_memcpy(copy.data, from, bytes);
}

void commit_copies() { copies[index_of(self)].committed[self->commits++ % most_commits] = self->copies; }

void await_copies(i32 pending) {
    if (pending >= most_commits) fail("too many commits are pending for the emulator");
    if (self->commits <= pending) return;
    const Copies &mine = copies[index_of(self)];
    while (self->landed_copies < mine.committed[(self->commits - 1 - pending) % most_commits]) {
        const Copy &copy = mine.started[self->landed_copies++ % most_copies];
        touch_shared(self->rank, copy.offset, copy.bytes, landing_copy);
        __builtin_memcpy(shared() + copy.offset, copy.data, copy.bytes);
    }
}

void store_in_block(i32 rank, f32 *place, f32 first, f32 second) {
    if (rank < 0 || rank >= launch.cluster) fail("the cluster has no block %d", rank);
    if (rank != self->rank && !self->departures) fail("it stores in block %d, which may not have started", rank);
    if (!cluster[rank].alive) fail("it stores in block %d, which has exited", rank);
    check_aligned(place, 8, "a store in another block");
    const i32 offset = shared_offset(place, 8);
    touch_shared(rank, offset, 8, writing);
    const f32 both[] = {first, second};
    __builtin_memcpy(shared_memory[rank] + offset, both, 8);
}

extern "C" {

#define REPORTS_OF(bytes)                                                  \
    void __asan_load##bytes##_noabort(void *at) { touch(at, bytes, false); } \
    void __asan_store##bytes##_noabort(void *at) { touch(at, bytes, true); }
REPORTS_OF(1) REPORTS_OF(2) REPORTS_OF(4) REPORTS_OF(8) REPORTS_OF(16)
void __asan_loadN_noabort(void *at, u64 bytes) { touch(at, bytes, false); }
void __asan_storeN_noabort(void *at, u64 bytes) { touch(at, bytes, true); }
void __asan_handle_no_return() {}

void *__asan_memmove(void *to, const void *from, u64 bytes) {
    touch(from, bytes, false), touch(to, bytes, true);
    return __builtin_memmove(to, from, bytes);
}
void *__asan_memcpy(void *to, const void *from, u64 bytes) { return __asan_memmove(to, from, bytes); }
void *__asan_memset(void *to, i32 value, u64 bytes) {
    touch(to, bytes, true);
    return __builtin_memset(to, value, bytes);
}

void __ubsan_handle_type_mismatch_v1(void *, void *pointer) { fail("an access at %p is not aligned", pointer); }
void __ubsan_handle_alignment_assumption() { fail("an access is not aligned"); }
void __ubsan_handle_out_of_bounds() { fail("an index is outside an array of registers"); }
void __ubsan_handle_divrem_overflow() { fail("an integer is divided by zero"); }

/* What went wrong, or an empty string. */
const char *emulate(const Launch *given) {
    launch = *given, *failure = 0, follows_a_writer = has_atomics = false, launch_started = ++now;
    for (i64 each = 0; each < launch.allocation_count; each++) follows_a_writer |= launch.allocations[each].written;
    for (i32 first = 0; first < launch.blocks && !*failure; first += launch.cluster) {
        cluster_started = ++now;
        for (i32 rank = 0; rank < launch.cluster; rank++) {
            __builtin_memset(shared_memory[rank], (u8)poison, launch.shared_bytes);
            start_block(rank, first + rank);
        }
        run_cluster();
        check_rewrites();
    }
    return failure;
}
}

} // namespace emulator
