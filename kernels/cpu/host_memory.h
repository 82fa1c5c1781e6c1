/* How much memory this process may have. */
#pragma once

#include "kernels/device.h"

/* The machine's total and available memory, cut to the limits of the process's cgroup (version 1 or
 * 2) and of those above it. Cached files count as available. `root` is the folder that holds proc/
 * and sys/, without its last slash: "" for the running system. */
lks_device_memory lks_host_memory(const char *root);
