/* Writes records as a FlashInfer-Bench trace set; docs/kernels.md has its layout. */
#pragma once

#include "kernels/trace/records.h"

/* The author of the baseline solutions. */
#define LKS_BASELINE_AUTHOR "lockstep"

/* Makes the folder, and makes sure that it can be written. */
bool lks_trace_set_prepare(const char *folder, lks_error *error);

/* Adds to what the folder holds. Any number of processes may, at once. */
bool lks_trace_set_add(const char *folder, const lks_records *records, lks_error *error);

/* Replaces the file, which is given from the folder on, and makes its folders. Takes the JSON. */
bool lks_trace_set_write(const char *folder, const char *file, json_t *json, lks_error *error);
