// Runs a kernel's work-items as fibres, wavefront by wavefront.
//
// A wavefront runs on, through its shuffles, until all its lanes wait at a barrier or have ended.
// Only then does the next one start, so that a missing barrier or a wrong lane count shows.
// With 32 lanes, groups and wavefronts take their turns last to first.

#undef _FORTIFY_SOURCE  // it forbids a longjmp to another stack
#include "fibres.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
int warpSize = getenv("LANES") ? atoi(getenv("LANES")) : 64;
}

namespace {

enum State { READY, AT_SHUFFLE, AT_BARRIER, ENDED };

struct Fibre {
    jmp_buf resume;
    bool made;
    State state;
    int site, source;
    unsigned long long given, received;
};

constexpr size_t STACK_BYTES = 128 << 10;
Fibre fibres[MOST_ITEMS];
jmp_buf scheduler;
Kernel running;
void** running_arguments;
std::mutex one_launch;

Fibre& current() { return fibres[threadIdx.x]; }

// Not swapcontext, which makes a system call each time.
void suspend(State state) {
    current().state = state;
    if (!_setjmp(current().resume)) _longjmp(scheduler, 1);
}

void live() {
    for (;; suspend(ENDED)) running.enter(running_arguments);
}

__attribute__((noinline)) void resume(int item) {
    threadIdx.x = item;
    if (_setjmp(scheduler)) return;
    if (current().made) _longjmp(current().resume, 1);
    static ucontext_t start;
    getcontext(&start);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK;
    // Stacks that start at equal offsets into a page would evict each other from the cache.
    size_t size = STACK_BYTES - item % 64 * 64;
    start.uc_stack = {mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0), 0, size};
    makecontext(&start, live, 0);
    current().made = true;
    setcontext(&start);
}

void run_wavefront(int first, int end) {
    for (bool shuffled = true; shuffled;) {
        for (int item = first; item < end; item++) {
            if (fibres[item].state == READY) resume(item);
        }
        shuffled = false;
        for (int item = first; item < end; item++) {
            if (fibres[item].state != AT_SHUFFLE) continue;
            int source = first + fibres[item].source;
            bool active = source < end && fibres[source].state == AT_SHUFFLE;
            fibres[item].received = active ? fibres[source].given : ~0ull;
            shuffled = true;
        }
        for (int item = first; shuffled && item < end; item++) {
            if (fibres[item].state == AT_SHUFFLE) fibres[item].state = READY;
        }
    }
}

unsigned in_turn(unsigned turn, unsigned count) { return warpSize == 32 ? count - 1 - turn : turn; }

bool run_group(int items) {
    int wavefronts = (items + warpSize - 1) / warpSize;
    do {
        for (int item = 0; item < items; item++) fibres[item].state = READY;
        for (int turn = 0; turn < wavefronts; turn++) {
            int first = in_turn(turn, wavefronts) * warpSize;
            run_wavefront(first, std::min(first + warpSize, items));
        }
        for (int item = 1; item < items; item++) {
            if (fibres[item].state != fibres[0].state) return false;
            if (fibres[0].state == AT_BARRIER && fibres[item].site != fibres[0].site) return false;
        }
    } while (fibres[0].state != ENDED);
    return true;
}

}  // namespace

extern "C" void wait_for_group(int site) {
    current().site = site;
    suspend(AT_BARRIER);
}

extern "C" unsigned long long exchange_in_wavefront(unsigned long long bits, int source) {
    current().given = bits;
    current().source = source;
    suspend(AT_SHUFFLE);
    return current().received;
}

bool run_kernel(Kernel kernel, unsigned groups, unsigned items, void** arguments) {
    std::lock_guard lock(one_launch);
    running = kernel;
    running_arguments = arguments;
    gridDim = {groups, 1, 1};
    blockDim = {items, 1, 1};
    for (unsigned turn = 0; turn < groups; turn++) {
        blockIdx.x = in_turn(turn, groups);
        kernel.spoil_shared_memory();
        if (!run_group(items)) {
            for (Fibre& fibre : fibres) fibre.made = false;  // they are stuck in this kernel
            return false;
        }
    }
    return true;
}
