/* Opens what --lora-modules names. */
#pragma once

#include "launcher/model.h"

/* Reads each NAME=DIR into the model's architecture, and refuses by name one that does not fit. */
bool lks_model_add_adapters(lks_model *model, const lks_model_options *options, lks_error *error);

/* Differs if any adapter's name, place in the list or contents do. */
uint64_t lks_model_adapters_digest(const lks_model *model);
