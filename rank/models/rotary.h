/* Rotary frequencies from config.json: the default, linear, llama3 and yarn kinds. */
#pragma once

#include "rank/models/family.h"

/* Sets the architecture's `rotary`, and raises its `max_positions` where the scaling is there to
 * extend them. Errors are recorded in `config`. */
void lks_rotary_parse(lks_config config, lks_architecture *architecture);
