/* What each definition computes, in PyTorch. */
#pragma once

#include "base/buffer.h"
#include "kernels/trace/definitions.h"

/* Appends a module whose `run` takes the inputs and returns the outputs. */
void lks_write_reference(const lks_definition *definition, lks_buffer *source);
