#pragma once

struct dim3 {
    unsigned x, y, z;
};

// The two entries of a kernel that was compiled with device.h.
struct Kernel {
    void (*enter)(void** arguments);
    void (*spoil_shared_memory)();
};

constexpr unsigned MOST_ITEMS = 1024;
extern "C" int warpSize;

// False if the work-items of a group did not all reach the same barriers.
bool run_kernel(Kernel kernel, unsigned groups, unsigned items, void** arguments);
