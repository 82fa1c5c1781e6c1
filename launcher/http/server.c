#include "launcher/http/server.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/thread.h"
#include "launcher/commands.h"

/* The least time that clients have to read their last answers. */
#define PARTING_SECONDS 0.25

static const char *find_api_key(const lks_options *options) {
    const char *const keys[] = {options->api_key, getenv("LOCKSTEP_API_KEY"),
                                getenv("VLLM_API_KEY")};
    for (size_t i = 0; i < LKS_LENGTH(keys); i++) {
        if (keys[i] && *keys[i]) {
            return keys[i];
        }
    }
    return NULL;
}

static void close_server(void *self) {
    lks_server *server = self;
    if (server->listener.socket >= 0) {
        close(server->listener.socket);
    }
    lks_api_destroy(server->api);
    lks_errands_free(&server->completions);
    lks_errands_free(&server->lookups);
    pthread_mutex_destroy(&server->lock);
    free(server->unwanted.items);
    free(server);
}

static void *open_server(const lks_service_setup *setup, lks_error *error) {
    const lks_options *options = setup->options;
    lks_server *server = LKS_NEW(lks_server, 1);
    server->setup = *setup;
    server->api_key = find_api_key(options);
    server->listener.socket = -1;
    lks_errands_init(&server->completions);
    lks_errands_init(&server->lookups);
    pthread_mutex_init(&server->lock, NULL);
    lks_api_settings settings = lks_options_for_api(options);
    server->api =
        lks_api_create(&setup->model->assets, &setup->model->architecture, &settings, error);
    if (!server->api ||
        !lks_listener_open(options->host, options->port, &server->listener, error)) {
        close_server(server);
        return NULL;
    }
    return server;
}

static bool announce(const lks_server *server, lks_error *error) {
    const char *path = server->setup.options->url_file;
    char *line = lks_format("%s\n", server->listener.url);
    bool written = !path || lks_file_replace(path, line, strlen(line), error);
    free(line);
    if (written) {
        lks_log("serving %s at %s%s", server->api->settings.model_name, server->listener.url,
                server->api_key ? ", to clients with the key" : "");
    }
    return written;
}

static lks_http *start_serving(lks_server *server, lks_engine *engine, lks_error *error) {
    server->engine = engine;
    server->api->settings.max_model_len = lks_engine_describe(engine).capacity.max_model_len;
    server->metrics.engine = lks_engine_count(engine);
    server->metrics.pages = server->metrics.engine.free_pages;
    if (!announce(server, error)) {
        return NULL;
    }
    int socket = server->listener.socket;
    server->listener.socket = -1;
    lks_http_handlers handlers = lks_server_handlers(server);
    return lks_http_start(socket, &handlers, error);
}

static int run_server(void *self, lks_engine *engine) {
    lks_server *server = self;
    const lks_stop *stop = server->setup.stop;
    lks_error error;
    lks_http *http = start_serving(server, engine, &error);
    if (!http) {
        lks_log("%s", error.message);
        return LKS_EXIT_REFUSED;
    }
    pthread_t looker = lks_thread_start(lks_server_look_up, server);
    lks_pipeline_outcome outcome = lks_server_complete(server, &error);
    lks_errands_close(&server->lookups);
    pthread_join(looker, NULL);
    bool drained = outcome == LKS_PIPELINE_FINISHED;
    lks_http_stop(http, fmax(lks_now() + PARTING_SECONDS, drained ? stop->drain_ends : 0));
    if (outcome == LKS_PIPELINE_ENGINE_FAULT) {
        lks_world_abort(server->setup.world, &error);
    }
    lks_log("stopped by %s, %s", stop->reason,
            drained ? "with every request answered" : "and open requests were cut off");
    return drained ? LKS_EXIT_DONE : LKS_EXIT_STOPPED;
}

const lks_service lks_http_service = {
    .open = open_server,
    .run = run_server,
    .close = close_server,
    .last_words = "lockstep: stopped in mid-step, and open requests were cut off\n",
};
