#include "launcher/batch/job.h"

#include <pthread.h>
#include <string.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "launcher/batch/input.h"
#include "launcher/batch/manifest.h"
#include "launcher/batch/progress.h"
#include "launcher/batch/results.h"
#include "launcher/commands.h"

enum {
    ERRORS_SHOWN = 5,
    MAX_TEMPLATE_BYTES = 64 << 20,
};

/* In seconds. It reads most files whole, and so gives them the same order in every run. */
#define FILE_HEAD_START 0.25

typedef struct {
    lks_service_setup setup;
    uint64_t model_stamp;
    lks_api *api;
    lks_input *input;
    lks_results *results;
    lks_engine *engine;
    lks_buffer line; /* the writer thread's */

    pthread_mutex_t lock; /* of the next two */
    lks_tally tally;
    lks_progress progress;
} lks_job;

/* What a request's line needs, while the pipeline has the request. */
typedef struct {
    lks_buffer custom_id;
    int64_t index, line;
    lks_digest request;
} ticket;

/* Sums up all that shapes an answer and is not part of its request. */
static bool stamp_model(const lks_service_setup *setup, uint64_t *stamp, lks_error *error) {
    const lks_options *options = setup->options;
    lks_buffer facts = {0};
    lks_buffer_format(&facts, "%s %s\n", setup->model->fingerprint,
                      options->load_format == LKS_LOAD_DUMMY ? "dummy" : "stored");
    if (options->settings.deterministic) {
        lks_buffer_format(&facts, "deterministic %d\n",
                          lks_choose_cache_dtype(&options->settings, &setup->model->architecture));
    }
    bool ok = !options->chat_template ||
              lks_file_read(options->chat_template, MAX_TEMPLATE_BYTES, &facts, error);
    *stamp = lks_digest_of(facts.data, facts.length).low;
    lks_buffer_free(&facts);
    return ok;
}

static bool open_parts(lks_job *job, lks_error *error) {
    const lks_options *options = job->setup.options;
    const lks_model *model = job->setup.model;
    lks_api_settings settings = lks_options_for_api(options);
    job->api = lks_api_create(&model->assets, &model->architecture, &settings, error);
    if (!job->api || !stamp_model(&job->setup, &job->model_stamp, error)) {
        return false;
    }
    const char *sources[] = {options->input, options->model, options->chat_template};
    job->results = lks_results_open(
        &(lks_results_options){
            .path = options->output,
            .model = job->model_stamp,
            .overwrite = options->overwrite,
            .resume = strcmp(options->input, "-") != 0,
            .sources = sources,
            .source_count = LKS_LENGTH(sources),
        },
        error);
    if (!job->results ||
        !lks_input_count(options->input, options->shard, &job->tally.total, error)) {
        return false;
    }
    if (!settings.deterministic) {
        job->api->settings.clock = lks_results_clock(job->results);
    }
    job->input = lks_input_open(options->input, options->shard, error);
    return job->input != NULL;
}

static void close_job(void *self) {
    lks_job *job = self;
    lks_input_close(job->input);
    lks_results_close(job->results);
    lks_api_destroy(job->api);
    lks_buffer_free(&job->line);
    pthread_mutex_destroy(&job->lock);
    free(job);
}

static void *open_job(const lks_service_setup *setup, lks_error *error) {
    lks_job *job = LKS_NEW(lks_job, 1);
    job->setup = *setup;
    pthread_mutex_init(&job->lock, NULL);
    if (!open_parts(job, error)) {
        close_job(job);
        return NULL;
    }
    return job;
}

static lks_digest digest_request(const lks_job *job, const lks_entry *entry) {
    lks_call call = lks_entry_call(entry);
    /* A refused record is never looked up, and only needs an id that no other line has. */
    lks_digest asked = {.low = (uint64_t)entry->index};
    if (call.body) {
        lks_call_digest summary = lks_call_summarise(job->api, &call);
        asked = (lks_digest){.low = summary.low, .high = summary.high};
    }
    return lks_digest_extend(asked, call.key, call.key_length);
}

static bool resume_request(lks_job *job, const lks_entry *entry, lks_digest request) {
    bool cut_off = false;
    if (!entry->envelope.body ||
        !lks_results_reuse(job->results, entry->index, request, &cut_off)) {
        return false;
    }
    pthread_mutex_lock(&job->lock);
    job->tally.resumed++;
    job->tally.succeeded++;
    job->tally.cut_off += cut_off;
    pthread_mutex_unlock(&job->lock);
    return true;
}

static lks_source_status next_arrival(void *self, lks_arrival *arrival, lks_error *error) {
    lks_job *job = self;
    for (;;) {
        lks_entry entry;
        lks_read_status status = lks_input_next(job->input, &entry, error);
        if (status != LKS_READ_ONE) {
            return status == LKS_READ_ENDED ? LKS_SOURCE_ENDED : LKS_SOURCE_FAILED;
        }
        lks_digest request = digest_request(job, &entry);
        if (!resume_request(job, &entry, request)) {
            ticket *owner = LKS_NEW(ticket, 1);
            *owner = (ticket){entry.envelope.custom_id, entry.index, entry.line, request};
            *arrival = (lks_arrival){
                .owner = owner,
                .call = lks_entry_call(&entry),
                .bytes = entry.bytes,
                .refusal = entry.envelope.refusal,
            };
            return LKS_SOURCE_ARRIVED;
        }
        lks_entry_free(&entry);
    }
}

static void interrupt_input(void *self) {
    lks_input_interrupt(((lks_job *)self)->input);
}

static void drop_ticket(void *self, void *owner) {
    (void)self;
    lks_buffer_free(&((ticket *)owner)->custom_id);
    free(owner);
}

static void count_reply(lks_job *job, int64_t line, const lks_reply *reply) {
    lks_tally *tally = &job->tally;
    pthread_mutex_lock(&job->lock);
    if (!reply->refusal) {
        tally->succeeded++;
        tally->cut_off += reply->cut_off;
        tally->prompt_tokens += reply->prompt_tokens;
        tally->cached_tokens += reply->cached_tokens;
        tally->generated_tokens += reply->completion_tokens;
    } else if (++tally->failed <= ERRORS_SHOWN) {
        lks_progress_clear(&job->progress);
        lks_log("%s:%lld: %s%s", lks_decoder_name(job->setup.options->input), (long long)line,
                reply->refusal->error.message,
                tally->failed == ERRORS_SHOWN ? " (further errors are only in the results)" : "");
    }
    pthread_mutex_unlock(&job->lock);
}

static bool save_reply(void *self, void *owner, const lks_reply *reply, lks_error *error) {
    lks_job *job = self;
    const ticket *asked = owner;
    lks_stamp stamp = {job->model_stamp, job->api->settings.clock, asked->request};
    lks_buffer_truncate(&job->line, 0);
    lks_result_line_write(&job->line, &stamp, &asked->custom_id, asked->line, reply);
    bool ok = lks_results_add(job->results, asked->index, &job->line, error);
    if (ok) {
        count_reply(job, asked->line, reply);
    }
    drop_ticket(job, owner);
    return ok;
}

static bool flush_results(void *self, lks_error *error) {
    return lks_results_flush(((lks_job *)self)->results, error);
}

static bool too_many_failures(const lks_job *job) {
    long long most = job->setup.options->max_failures;
    return most >= 0 && job->tally.failed > most;
}

static lks_pipeline_order between_steps(void *self) {
    lks_job *job = self;
    pthread_mutex_lock(&job->lock);
    lks_progress_update(&job->progress, &job->tally,
                        lks_engine_count(job->engine).generated_tokens);
    bool give_up = too_many_failures(job);
    pthread_mutex_unlock(&job->lock);
    return give_up ? LKS_PIPELINE_STOP : lks_stop_order(job->setup.stop);
}

static bool write_manifest(const lks_job *job, const char *status, lks_error *error) {
    const char *path = lks_results_manifest_path(job->results);
    const lks_expert_load *experts = lks_engine_expert_load(job->engine); /* ends the last steps */
    lks_manifest manifest = {
        .status = status,
        .options = job->setup.options,
        .world = job->setup.world,
        .model = job->setup.model,
        .model_stamp = job->model_stamp,
        .input = lks_input_digest(job->input),
        .tally = job->tally,
        .report = lks_engine_describe(job->engine),
        .counts = lks_engine_count(job->engine),
        .experts = experts,
        .first_started = lks_results_clock(job->results),
        .start_seconds = job->progress.started - job->setup.stop->started,
        .run_seconds = lks_now() - job->progress.started,
    };
    return !path || lks_manifest_write(path, lks_manifest_describe(&manifest), error);
}

static int fail(const lks_error *error) {
    lks_log("%s", error->message);
    return LKS_EXIT_FAILED;
}

/* Ends a job that has requests left, for the reason in `why`. */
static int suspend(lks_job *job, int status, const lks_error *why) {
    const char *output = job->setup.options->output;
    lks_log("%s", why->message);
    lks_progress_summarise(&job->progress, &job->tally);
    lks_error error;
    if (!lks_results_suspend(job->results, &error) ||
        !write_manifest(job, status == LKS_EXIT_STOPPED ? "stopped" : "failed", &error)) {
        status = strcmp(error.message, why->message) == 0 ? LKS_EXIT_FAILED : fail(&error);
    }
    if (lks_results_manifest_path(job->results) && strcmp(job->setup.options->input, "-") != 0) {
        lks_log("finished lines are kept in %s.partial; to go on, run the same command again%s",
                output, job->setup.options->overwrite ? " without --overwrite" : "");
    }
    return status;
}

static int finish(lks_job *job) {
    lks_tally *tally = &job->tally;
    tally->total = tally->succeeded + tally->failed;
    lks_stop_lift_limit();
    lks_error error;
    if (!lks_results_finish(job->results, &error)) {
        return suspend(job, LKS_EXIT_FAILED, &error);
    }
    lks_progress_summarise(&job->progress, tally);
    int64_t unused = lks_results_earlier(job->results) - tally->resumed;
    if (unused > 0) {
        lks_log("%s earlier answers were dropped, as their requests were edited or removed",
                lks_count(unused).text);
    }
    if (!write_manifest(job, "finished", &error)) {
        return fail(&error);
    }
    if (tally->succeeded == 0 && tally->failed > 0) {
        return fail(&(lks_error){"not one request succeeded"});
    }
    return LKS_EXIT_DONE;
}

static int run_job(void *self, lks_engine *engine) {
    lks_job *job = self;
    lks_error error;
    if (!lks_results_begin(job->results, &error)) {
        return fail(&error);
    }
    if (lks_results_earlier(job->results) > 0) {
        lks_log("resuming with %s earlier answers",
                lks_count(lks_results_earlier(job->results)).text);
    }
    job->engine = engine;
    job->api->settings.max_model_len = lks_engine_describe(engine).capacity.max_model_len;
    job->progress = lks_progress_start(job->setup.options->progress);
    lks_pipeline pipeline = {
        .api = job->api,
        .engine = engine,
        .watchdog = job->setup.world->watchdog,
        .source = {.self = job,
                   .next = next_arrival,
                   .interrupt = interrupt_input,
                   .head_start = job->tally.total < 0 ? 0 : FILE_HEAD_START},
        .sink = {.self = job, .reply = save_reply, .flush = flush_results, .drop = drop_ticket},
        .between_steps = between_steps,
        .self = job,
    };
    lks_pipeline_outcome outcome = lks_pipeline_run(&pipeline, &error);
    lks_progress_clear(&job->progress);

    if (outcome == LKS_PIPELINE_ENGINE_FAULT) {
        /* The device may be past asking, so there is no manifest. */
        lks_results_suspend(job->results, &(lks_error){{0}});
        lks_world_abort(job->setup.world, &error);
    }
    if (outcome == LKS_PIPELINE_FAILED) {
        return suspend(job, LKS_EXIT_FAILED, &error);
    }
    if (too_many_failures(job)) {
        lks_error_set(&error, "more requests failed than the %s that --max-failures allows",
                      lks_count(job->setup.options->max_failures).text);
        return suspend(job, LKS_EXIT_FAILED, &error);
    }
    if (outcome == LKS_PIPELINE_STOPPED) {
        lks_error_set(&error, "stopped early by %s", job->setup.stop->reason);
        return suspend(job, LKS_EXIT_STOPPED, &error);
    }
    return finish(job);
}

const lks_service lks_batch_job = {
    .open = open_job,
    .run = run_job,
    .close = close_job,
    .last_words =
        "lockstep: stopped in mid-step; finished lines are saved, and the same command goes on\n",
};
