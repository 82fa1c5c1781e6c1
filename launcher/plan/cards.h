/* The GPUs that `plan` knows. */
#pragma once

#include "rank/job_plan.h"

typedef struct {
    const char *name, *alias; /* as --gpu spells them; the alias may be NULL */
    lks_gpu_size size;
    double read;        /* bytes a second */
    double multiply;    /* BF16 operations a second */
    double link;        /* bytes a second to its peers, one way; always from the datasheet */
    const char *source; /* of `read` and `multiply` */
} lks_card;

/* Case does not matter. The error lists the names. */
const lks_card *lks_card_find(const char *name, lks_error *error);
