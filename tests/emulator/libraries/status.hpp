#pragma once

#include <cuda_runtime_api.h>

#include <cstdio>

#include "tests/emulator/fault.hpp"
#include "tests/emulator/queue.hpp"

namespace emulator {

/* Runs the body of a runtime call. A fault in it is printed and refuses the call; one in queued
 * work fails every later call. */
template <typename Body>
cudaError_t status_of(Body body) {
    try {
        body();
    } catch (const fault &cause) {
        fprintf(stderr, "emulated GPU: %s\n", cause.what());
        return cudaErrorInvalidValue;
    }
    return has_faulted() ? cudaErrorLaunchFailure : cudaSuccess;
}

inline void forbid_in_capture(const char *what) {
    if (is_capturing()) {
        throw fault(what, " is not allowed in a capture");
    }
}

} // namespace emulator
