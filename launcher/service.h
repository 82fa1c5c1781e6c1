/* What `run` and `serve` have in common: every rank loads its share of the model, and rank 0 puts
 * the engine to a use, the service. */
#pragma once

#include "launcher/model.h"
#include "launcher/options.h"
#include "launcher/stop.h"

/* Everything that it points to outlives the service. */
typedef struct {
    const lks_options *options;
    const lks_world *world;
    const lks_model *model;
    lks_stop *stop;
} lks_service_setup;

/* Called on rank 0 alone. */
typedef struct {
    /* Checks and claims all that it can without weights. NULL refuses the command. */
    void *(*open)(const lks_service_setup *setup, lks_error *error);
    /* Returns the exit status. After a fault in the engine it aborts the world instead. */
    int (*run)(void *self, lks_engine *engine);
    void (*close)(void *self);
    const char *last_words; /* a line for when a stop cannot wait for the step to end */
} lks_service;

/* On every rank: joins the world, runs the service, leaves, and returns the exit status. */
int lks_service_run(const lks_service *service, const lks_options *options);
