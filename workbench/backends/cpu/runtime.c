/* The thread team, and the loop that runs a table of kernels on it.
 *
 * Every thread walks the table by itself. It takes tasks from its own share of a step, then from the others' shares,
 * and moves on once the step's tasks are all done. So no thread is ever waited for unless it holds a task: a worker
 * that wakes late, or never, costs only its help.
 *
 * Python handles signals only between native calls, so a long run pauses now and then. The counters say where it was.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef int64_t i64;
typedef int (*Kernel)(void *const *buffers, const i64 *sizes, char *scratch, i64 first, i64 last, i64 *fault);

typedef struct {
    Kernel kernel;
    const i64 *operands; /* places in Run.values */
    i64 operand_count;
    const i64 *sizes;
    i64 tasks;
    i64 grain; /* tasks taken at a time */
} Step;

typedef struct {
    const Step *steps;
    i64 step_count;
    void *const *values;
    char *scratch;
    i64 scratch_bytes; /* for each thread */
    i64 *counters;     /* threads + 1 rows: the tasks taken of each thread's share, then the tasks done */
    i64 counter_row;
    double *timeline;
    i64 failed_step; /* from 1 */
    i64 fault[2];
    i64 first_step, paused;
    double deadline;
} Run;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    i64 threads, next_worker, busy;
    _Alignas(64) Run *run;
    i64 generation, inside, sleeping;
} Team;

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_SEQ_CST)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_SEQ_CST)
#define ADD(x, amount) __atomic_fetch_add(&(x), amount, __ATOMIC_SEQ_CST)

/* Long enough to bridge the Python between two calls in a loop; short enough that an idle notebook uses no CPU. */
static const double SPIN_SECONDS = 1e-3;

static const double PAUSE_SECONDS = 0.25;
enum { PAUSED = -1 };

static double seconds_on(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double now(void) { return seconds_on(CLOCK_MONOTONIC); }
static double roughly_now(void) { return seconds_on(CLOCK_MONOTONIC_COARSE); }

static void relax(unsigned *spins) {
    /* The thread that is waited for may need this very core. */
    if (++*spins % 256 == 0) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void take_tasks(Run *run, i64 number, i64 me, i64 threads, i64 *done) {
    const Step *step = &run->steps[number];
    void *buffers[step->operand_count + 1];
    for (i64 k = 0; k < step->operand_count; k++) buffers[k] = run->values[step->operands[k]];
    const i64 shares = step->tasks <= step->grain ? 1 : threads;
    if (me >= shares) return;
    i64 finished = 0, fault[2];
    for (i64 turn = 0; turn < shares; turn++) {
        const i64 owner = (me + turn) % shares;
        const i64 start = step->tasks * owner / shares, count = step->tasks * (owner + 1) / shares - start;
        i64 *taken = &run->counters[owner * run->counter_row + number], first;
        while (!LOAD(run->paused) && LOAD(*taken) < count && (first = ADD(*taken, step->grain)) < count) {
            const i64 last = first + step->grain < count ? first + step->grain : count;
            char *scratch = run->scratch + me * run->scratch_bytes;
            if (!LOAD(run->failed_step) && step->kernel(buffers, step->sizes, scratch, start + first, start + last, fault) &&
                !__atomic_exchange_n(&run->failed_step, number + 1, __ATOMIC_SEQ_CST))
                memcpy(run->fault, fault, sizeof fault);
            finished += last - first;
            if (me == 0 && roughly_now() > run->deadline) STORE(run->paused, 1);
        }
    }
    if (finished) ADD(*done, finished);
}

static void walk_steps(Run *run, i64 me, i64 threads) {
    const int timed = me == 0 && run->timeline;
    for (i64 number = LOAD(run->first_step); number < run->step_count; number++) {
        i64 *done = &run->counters[threads * run->counter_row + number];
        take_tasks(run, number, me, threads, done);
        for (unsigned spins = 0; !LOAD(run->paused) && LOAD(*done) < run->steps[number].tasks;) relax(&spins);
        if (LOAD(run->paused)) {
            if (me == 0) STORE(run->first_step, number);
            return;
        }
        if (timed) run->timeline[number + 1] = now();
    }
}

static i64 await_generation(Team *team, i64 seen) {
    const double deadline = now() + SPIN_SECONDS;
    for (unsigned spins = 0; LOAD(team->generation) == seen && (spins % 64 || now() < deadline);) relax(&spins);
    if (LOAD(team->generation) == seen) {
        pthread_mutex_lock(&team->lock);
        ADD(team->sleeping, 1);
        while (LOAD(team->generation) == seen) pthread_cond_wait(&team->wake, &team->lock);
        ADD(team->sleeping, -1);
        pthread_mutex_unlock(&team->lock);
    }
    return LOAD(team->generation);
}

static void *work(void *argument) {
    Team *team = argument;
    const i64 me = ADD(team->next_worker, 1);
    for (i64 seen = 0;;) {
        seen = await_generation(team, seen);
        ADD(team->inside, 1);
        Run *run = LOAD(team->run);
        if (run) walk_steps(run, me, team->threads);
        ADD(team->inside, -1);
    }
    return NULL;
}

/* The caller is thread 0. Workers inherit its CPU affinity, and leave signals to it. */
Team *create_team(i64 threads) {
    Team *team = aligned_alloc(_Alignof(Team), sizeof(Team));
    *team = (Team){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, .threads = threads, .next_worker = 1};
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    for (i64 worker = 1; worker < threads; worker++)
        if (pthread_create(&thread, NULL, work, team) == 0) pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return team;
}

/* Returns the number of the step that failed, from 1; or 0; or PAUSED, and then no thread is at work until the run is
 * resumed. A caller that finds the team busy works alone.
 */
i64 run_steps(Team *team, Run *run, i64 wants_help, i64 resumed) {
    if (!resumed) {
        memset(run->counters, 0, (team->threads + 1) * run->counter_row * sizeof(i64));
        run->failed_step = run->first_step = 0;
        if (run->timeline) run->timeline[0] = now();
    }
    run->paused = 0;
    run->deadline = roughly_now() + PAUSE_SECONDS;
    const int shared = wants_help && !__atomic_exchange_n(&team->busy, 1, __ATOMIC_SEQ_CST);
    if (shared) {
        STORE(team->run, run);
        ADD(team->generation, 1);
        if (LOAD(team->sleeping)) {
            pthread_mutex_lock(&team->lock);
            pthread_cond_broadcast(&team->wake);
            pthread_mutex_unlock(&team->lock);
        }
    }
    walk_steps(run, 0, team->threads);
    if (shared) {
        STORE(team->run, NULL);
        for (unsigned spins = 0; LOAD(team->inside);) relax(&spins);
        STORE(team->busy, 0);
    }
    return run->failed_step ? run->failed_step : run->paused ? PAUSED : 0;
}
