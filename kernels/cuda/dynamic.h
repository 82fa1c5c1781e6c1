/* NVIDIA's libraries are opened when first needed, so that the program runs where they are absent.
 */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct {
    const char *name;
    void *pointer; /* to the function pointer to fill */
} lks_symbol;

/* Declares a member that points to `function`, and names it for lks_load_library. */
#define LKS_FUNCTION(function) __typeof__(function) *function /* NOLINT(bugprone-macro-*) */
#define LKS_SYMBOL(owner, function)                                                                \
    { #function, &(owner)->function }

/* Looks on the loader's path and then in the CUDA toolkit. The library stays loaded. */
bool lks_load_library(const char *name, const lks_symbol *symbols, size_t count, lks_error *error);
