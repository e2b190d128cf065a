// Runs a grid on the host: one block at a time, with a fiber for each thread.
//
// Kernels are compiled with a sanitizer's instrumentation but without its library, so every load and store
// calls a hook below first. That finds, whatever the order of the threads, an access outside the kernel's
// arrays, a misaligned one, a race on shared memory, and a read of shared memory that was never written.

#undef _FORTIFY_SOURCE  // it forbids jumping to another stack
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int MAX_THREADS = 1024, STACK_BYTES = 1 << 16, SHARED_BYTES = 48 << 10, SEVERAL = -1;

enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE, FAILED };

struct Fiber {
    jmp_buf start, paused;
    State state;
    double offered, shown;
};

// The last write and the last reads of four bytes of shared memory. An epoch runs from barrier to barrier.
struct History {
    uint64_t written, read;
    int writer, reader;
};

struct Range {
    uintptr_t start, stop;
    bool holds(uintptr_t address, size_t size) const { return start <= address && address + size <= stop; }
};

struct {
    alignas(64) char argument[4096], stacks[MAX_THREADS][STACK_BYTES];
} local_memory;

Fiber fibers[MAX_THREADS];
History histories[SHARED_BYTES / 4];
jmp_buf scheduler;
void (*kernel)(void*);
unsigned fibers_made, thread, block;
uint64_t epoch, first_epoch, last_refusal[2];
Range shared;
const Range* arrays;
int array_count;
char message[200];

const char* describe(const char* fault) {
    snprintf(message, sizeof message, "%s, in thread %u of block %u", fault, thread, block);
    return message;
}

[[noreturn]] void leave(State state) {
    fibers[thread].state = state;
    _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* fault) {
    describe(fault);
    leave(FAILED);
}

void pause(State state) {
    if (!_setjmp(fibers[thread].paused)) leave(state);
}

// swapcontext makes a system call, so it serves only to set up the stacks; jumps do the switching.
void fiber_main() {
    if (!_setjmp(fibers[thread].start)) leave(READY);
    kernel(local_memory.argument);
    leave(DONE);
}

void make_fiber() {
    static ucontext_t context;
    thread = fibers_made++;
    getcontext(&context);
    context.uc_stack.ss_sp = local_memory.stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) State resume(unsigned which) {
    thread = which;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].state == READY ? fibers[thread].start : fibers[thread].paused, 1);
    return fibers[thread].state;
}

// Up to the warp's next barrier, or its end.
State run_warp(unsigned first) {
    for (;;) {
        for (unsigned i = first; i < first + 32; ++i) {
            if (resume(i) == FAILED) return FAILED;
            if (fibers[i].state != fibers[first].state) return describe("a shuffle or barrier is not reached by all"), FAILED;
        }
        if (fibers[first].state != AT_SHUFFLE) return fibers[first].state;
        for (unsigned i = first; i < first + 32; ++i) fibers[i].shown = fibers[i].offered;
    }
}

bool run_block(unsigned threads) {
    for (unsigned i = 0; i < threads; ++i) fibers[i].state = READY;
    for (first_epoch = ++epoch;; ++epoch) {
        for (unsigned first = 0; first < threads; first += 32) {
            const State state = run_warp(first);
            if (state == FAILED) return false;
            if (state != fibers[0].state) return describe("a barrier is not reached by all"), false;
        }
        if (fibers[0].state == DONE) return true;
    }
}

void touch_shared(History& h, bool write) {
    const int me = thread;
    if ((h.written == epoch && h.writer != me) || (write && h.read == epoch && h.reader != me)) {
        fail("a race on shared memory");
    }
    if (write) {
        h.written = epoch, h.writer = me;
    } else {
        if (h.written < first_epoch) fail("a read of shared memory that was never written");
        h.reader = h.read == epoch && h.reader != me ? SEVERAL : me;
        h.read = epoch;
    }
}

// CuPy compiles with -ftz=true. A CPU has one switch for all widths, so float64 subnormals go too.
struct FlushingSubnormals {
#ifdef __x86_64__
    const unsigned before = __builtin_ia32_stmxcsr();
    FlushingSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }  // results, and operands
    ~FlushingSubnormals() { __builtin_ia32_ldmxcsr(before); }
#else
    const unsigned before = __builtin_aarch64_get_fpcr();
    FlushingSubnormals() { __builtin_aarch64_set_fpcr(before | 1 << 24); }
    ~FlushingSubnormals() { __builtin_aarch64_set_fpcr(before); }
#endif
};

inline void touch(const void* pointer, size_t size, bool write) {
    const uintptr_t address = uintptr_t(pointer);
    if (address - uintptr_t(&local_memory) < sizeof local_memory) return;
    if (shared.holds(address, size)) {
        for (size_t i = 0; i < size; i += 4) touch_shared(histories[(address + i - shared.start) / 4], write);
        return;
    }
    for (int i = 0; i < array_count; ++i) {
        if (arrays[i].holds(address, size)) return;
    }
    fail(write ? "a write out of bounds" : "a read out of bounds");
}

}  // namespace

extern "C" {

// Returns null, or what went wrong. `ranges` are the shared memory, and then the kernel's arrays.
const char* launch(
    void (*function)(void*), const char* argument, int size, unsigned blocks, unsigned threads,
    const Range* ranges, int count
) {
    kernel = function, shared = ranges[0], arrays = ranges + 1, array_count = count - 1;
    if (shared.stop - shared.start > SHARED_BYTES) return "too much shared memory";
    memcpy(local_memory.argument, argument, size);
    while (fibers_made < threads) make_fiber();
    const FlushingSubnormals flushing;
    for (block = 0; block < blocks; ++block) {
        if (!run_block(threads)) return message;
    }
    return nullptr;
}

unsigned emulated_thread() { return thread; }
unsigned emulated_block() { return block; }

void __syncthreads() { pause(AT_BARRIER); }

int __syncthreads_and(int predicate) {
    const uint64_t arrival = epoch;
    if (!predicate) last_refusal[arrival % 2] = arrival;
    pause(AT_BARRIER);
    return last_refusal[arrival % 2] != arrival;
}

double __shfl_xor_sync(unsigned lanes, double value, int distance) {
    if (lanes != 0xffffffff || distance < 1 || distance > 31) fail("a shuffle that is not of one whole warp");
    fibers[thread].offered = value;
    pause(AT_SHUFFLE);
    return fibers[thread ^ distance].shown;
}

float from_half_bits(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
uint16_t to_half_bits(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }

#define HOOKS(size)                                                                \
    void __tsan_read##size(void* address) { touch(address, size, false); }         \
    void __tsan_write##size(void* address) { touch(address, size, true); }         \
    void __tsan_unaligned_read##size(void* address) { touch(address, size, false); } \
    void __tsan_unaligned_write##size(void* address) { touch(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

void __tsan_read_range(void* address, size_t size) { touch(address, size, false); }
void __tsan_write_range(void* address, size_t size) { touch(address, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }

}
