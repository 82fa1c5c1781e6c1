/* Calls a function of a shared library through tvm-ffi's C ABI. The ABI is stable and small, so
 * neither its headers nor, unless the library itself does, its runtime are needed. */
#pragma once

#include "kernels/device.h"
#include "kernels/trace/definitions.h"

typedef struct lks_ffi_function lks_ffi_function;

/* Runs the library's code. `runtime` is the path of a libtvm_ffi.so, which need not exist. */
lks_ffi_function *lks_ffi_open(const char *library, const char *symbol, const char *runtime,
                               lks_error *error);

/* Does nothing with NULL. The library stays loaded, since graphs may hold its kernels. */
void lks_ffi_close(lks_ffi_function *function);

/* Queues the function on the device. `values` has an address for each of the operands: of a dense
 * tensor on the device, or of a scalar on the host. */
bool lks_ffi_call(const lks_ffi_function *function, lks_device *device,
                  const lks_operands *operands, const void *const *values, lks_error *error);
