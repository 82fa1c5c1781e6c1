/* The card's memory, and host memory that it can reach.
 *
 * A device address is no valid address on the host, so host code that follows one crashes, as it
 * does beside a GPU. Each allocation has a range of its own, with its exact bounds. */
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct allocation {
    uint64_t address = 0;
    char *data = nullptr;
    size_t bytes = 0;
    uint32_t *writers = nullptr; /* for each word, the number of the launch that wrote it last */
    int file = -1;               /* if other processes may map it */
    bool is_own = true;
};

/* What another process needs to map an allocation. */
struct shared_handle {
    int process, file;
    size_t bytes;
};

uint64_t allocate_on_device(size_t bytes);
void *allocate_pinned(size_t bytes);
bool release(uint64_t address); /* false if no allocation starts there */
size_t device_bytes_in_use();

shared_handle share(uint64_t address);
uint64_t map_shared(shared_handle handle);

bool is_device_address(uint64_t address);

/* The allocation, on the device or pinned, that holds all of a range; null if none does. */
const allocation *find_allocation(uint64_t address, size_t bytes);

/* Where the emulator keeps such a range. A fault if no allocation holds it. */
char *reach(uint64_t address, size_t bytes);

/* memset, which leaves untouched pages untouched. */
void fill(uint64_t address, int value, size_t bytes);

template <typename T>
T *reach(const void *address, size_t count) {
    return reinterpret_cast<T *>(reach(reinterpret_cast<uint64_t>(address), count * sizeof(T)));
}

} // namespace emulator
