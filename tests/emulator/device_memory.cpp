#include "tests/emulator/device_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string>

#include "tests/emulator/fault.hpp"

namespace emulator {

static constexpr uint64_t DEVICE_TAG = 0x10ULL << 56;
static constexpr int RANGE_BITS = 40;
static constexpr size_t PAGE = 4096;

/* Entries never move, so kernels read them while the host makes others. */
static std::array<allocation, 1 << 14> on_device;
static std::array<allocation, 256> pinned;
static size_t last_range;

static char *map(size_t bytes, int file = -1, char *at = nullptr) {
    int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE : MAP_SHARED;
    void *data = mmap(at, bytes, PROT_READ | PROT_WRITE, flags | (at ? MAP_FIXED : 0), file, 0);
    if (data == MAP_FAILED) {
        throw fault("cannot map ", bytes, " bytes: ", strerror(errno));
    }
    return static_cast<char *>(data);
}

static uint32_t *map_writers(size_t bytes) {
    return reinterpret_cast<uint32_t *>(map(bytes + 4));
}

/* Ranges are used in turn, so that a stale pointer stays invalid for long. */
static uint64_t add_range(char *data, size_t bytes, bool is_own) {
    for (size_t tries = 0; tries < on_device.size(); tries++) {
        last_range = (last_range + 1) % on_device.size();
        if (allocation &entry = on_device[last_range]; !entry.data) {
            entry = {
                DEVICE_TAG | last_range << RANGE_BITS, data, bytes, map_writers(bytes), -1, is_own};
            return entry.address;
        }
    }
    throw fault("there are too many allocations");
}

uint64_t allocate_on_device(size_t bytes) {
    return add_range(map(bytes), bytes, true);
}

void *allocate_pinned(size_t bytes) {
    for (allocation &entry : pinned) {
        if (!entry.data) {
            char *data = map(bytes);
            entry = {reinterpret_cast<uint64_t>(data), data, bytes, map_writers(bytes)};
            return data;
        }
    }
    throw fault("there are too many pinned allocations");
}

bool is_device_address(uint64_t address) {
    return (address ^ DEVICE_TAG) >> RANGE_BITS < on_device.size();
}

static allocation *holder_of(uint64_t address, size_t bytes) {
    auto holds = [&](const allocation &entry) {
        return bytes <= entry.bytes && address - entry.address <= entry.bytes - bytes;
    };
    if (is_device_address(address)) {
        allocation &entry = on_device[(address ^ DEVICE_TAG) >> RANGE_BITS];
        return holds(entry) ? &entry : nullptr;
    }
    auto *entry = std::find_if(pinned.begin(), pinned.end(), holds);
    return entry == pinned.end() ? nullptr : entry;
}

const allocation *find_allocation(uint64_t address, size_t bytes) {
    return holder_of(address, bytes);
}

char *reach(uint64_t address, size_t bytes) {
    const allocation *entry = holder_of(address, bytes);
    if (!entry) {
        throw fault(bytes, " bytes at 0x", std::hex, address, " are in no allocation");
    }
    return entry->data + (address - entry->address);
}

bool release(uint64_t address) {
    allocation *entry = holder_of(address, 1);
    if (!entry || entry->address != address) {
        return false;
    }
    munmap(entry->data, entry->bytes);
    munmap(entry->writers, entry->bytes + 4);
    if (entry->file >= 0) {
        close(entry->file);
    }
    *entry = {};
    return true;
}

size_t device_bytes_in_use() {
    size_t bytes = 0;
    for (const allocation &entry : on_device) {
        bytes += entry.is_own ? entry.bytes : 0;
    }
    return bytes;
}

void fill(uint64_t address, int value, size_t bytes) {
    char *data = reach(address, bytes);
    const allocation *entry = holder_of(address, bytes);
    size_t dropped = 0;
    if (value == 0 && address == entry->address && entry->is_own && entry->file < 0) {
        dropped = bytes / PAGE * PAGE;
        madvise(data, dropped, MADV_DONTNEED);
    }
    memset(data + dropped, value, bytes - dropped);
}

shared_handle share(uint64_t address) {
    static const char ZEROS[PAGE] = {};
    allocation *entry = holder_of(address, 1);
    int file = entry ? memfd_create("emulated-gpu", MFD_CLOEXEC) : -1;
    bool ok = file >= 0 && ftruncate(file, (off_t)entry->bytes) == 0;
    for (size_t at = 0; ok && at < entry->bytes; at += PAGE) {
        size_t bytes = std::min(PAGE, entry->bytes - at);
        ok = memcmp(entry->data + at, ZEROS, bytes) == 0 ||
             pwrite(file, entry->data + at, bytes, (off_t)at) == (ssize_t)bytes;
    }
    if (!ok) {
        throw fault("cannot share an allocation");
    }
    map(entry->bytes, file, entry->data);
    entry->file = file;
    return {getpid(), file, entry->bytes};
}

uint64_t map_shared(shared_handle handle) {
    std::string path =
        "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) {
        throw fault("cannot open ", path, ": ", strerror(errno));
    }
    char *data = map(handle.bytes, file);
    close(file);
    return add_range(data, handle.bytes, false);
}

} // namespace emulator
