#include "launcher/service.h"

#include "base/log.h"
#include "launcher/commands.h"

/* For an error that all ranks have agreed on. */
static int refuse(const lks_world *world, const lks_error *error) {
    if (world->rank == 0) {
        lks_log("%s", error->message);
    }
    return LKS_EXIT_REFUSED;
}

static int run_engine(const lks_service *service, const lks_service_setup *setup, void *self) {
    lks_setup engine_setup = {
        .world = setup->world,
        .settings = &setup->options->settings,
        .architecture = &setup->model->architecture,
        .weights = setup->model->file,
    };
    lks_error error;
    lks_engine *engine = lks_engine_create(&engine_setup, &error);
    if (!engine) {
        return refuse(setup->world, &error);
    }
    /* The other ranks end with 0, and a launcher reports the status that is not. */
    int status = LKS_EXIT_DONE;
    if (self) {
        lks_activity before = lks_watchdog_expect(setup->world->watchdog, LKS_AWAITING_FILES);
        status = service->run(self, engine);
        lks_watchdog_expect(setup->world->watchdog, before);
    } else {
        lks_engine_follow(engine);
    }
    lks_engine_destroy(engine);
    return status;
}

/* Checks come in the order of their cost, and weights last, so that a refusal comes soon. */
static int run_in_world(const lks_service *service, const lks_options *options,
                        const lks_world *world, lks_stop *stop) {
    lks_error error;
    lks_layout layout;
    lks_model model;
    lks_model_options model_options = lks_options_for_model(options);
    if (!lks_layout_choose(&options->settings, world->size, world->size, &layout, &error) ||
        !lks_model_open_together(world, &model_options, &model, &error)) {
        return refuse(world, &error);
    }
    lks_service_setup setup = {.options = options, .world = world, .model = &model, .stop = stop};
    lks_activity before = lks_watchdog_expect(world->watchdog, LKS_AWAITING_FILES);
    void *self = world->rank == 0 ? service->open(&setup, &error) : NULL;
    lks_watchdog_expect(world->watchdog, before);
    /* Agreeing would put "rank 0" before a message that is about the files. */
    lks_error agreed = {{0}};
    bool opened = lks_world_agree(world, self || world->rank > 0, &agreed);
    int status = opened ? run_engine(service, &setup, self) : refuse(world, &error);
    if (self) {
        service->close(self);
    }
    lks_model_close(&model);
    return status;
}

int lks_service_run(const lks_service *service, const lks_options *options) {
    lks_stop stop =
        lks_stop_listen(options->time_limit, options->drain_timeout, service->last_words);
    lks_world world;
    lks_error error;
    if (!lks_world_join(&world, options->settings.collectives.stall_timeout, &error)) {
        lks_log("%s", error.message);
        return LKS_EXIT_REFUSED;
    }
    lks_stop_share(&stop, &world);
    int status = run_in_world(service, options, &world, &stop);
    lks_stop_unshare(&stop);
    lks_world_leave(&world);
    return status;
}
