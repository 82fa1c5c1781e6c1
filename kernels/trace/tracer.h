/* Records the calls of a device's ops, through a table that wraps the one it had. It changes no
 * result. It reads from the device, so no graph may be captured meanwhile. If the device has a
 * profile, calls are timed under their definitions' names, and the reading as LKS_TRACING_SPAN. */
#pragma once

#include "kernels/device.h"
#include "kernels/trace/records.h"

#define LKS_TRACING_SPAN "tracing"

/* The queue must be idle, for both. Wrappers of the op table end in the reverse of their order. */
void lks_tracer_start(lks_device *device);
void lks_tracer_stop(lks_device *device); /* does nothing without a tracer */

const lks_records *lks_tracer_records(const lks_device *device);

/* Notes a norm that is fused into a collective, and so passes by the table. Does nothing without a
 * tracer. */
void lks_tracer_note_norm(lks_device *device, const lks_add_norm_args *args);
