/* What a job has done so far. */
#pragma once

#include <stdint.h>

typedef struct {
    int64_t total; /* -1 while it is not known */
    /* Requests. Those that an earlier run answered count as resumed and as succeeded. */
    int64_t succeeded, failed, resumed, cut_off;
    /* Tokens, of this run's answers alone. */
    int64_t prompt_tokens, cached_tokens, generated_tokens;
} lks_tally;
