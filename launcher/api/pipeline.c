#include "launcher/api/pipeline.h"

#include "base/clock.h"
#include "base/memory.h"
#include "launcher/api/intake.h"
#include "launcher/api/writer.h"

enum {
    /* Refused calls never fill the engine, and a long run of them must not put off the next step.
     */
    MOST_ADMISSIONS = 4096,
    /* Bounds the memory that an impatient source can make the engine's queue take. */
    MOST_WAITING = 1 << 16,
};

#define IDLE_SECONDS 0.05

typedef struct {
    const lks_pipeline *pipeline;
    lks_intake *intake;
    lks_writer *writer;
    lks_delivery delivery;
    lks_cancellations cancellations;
    int64_t next_id;
} step_loop;

static void submit(step_loop *loop, lks_exchange *exchange) {
    size_t prompts = exchange->request.prompts.count;
    exchange->tickets = LKS_NEW(lks_ticket, prompts);
    for (size_t i = 0; i < prompts; i++) {
        lks_ticket *ticket = &exchange->tickets[i];
        *ticket = (lks_ticket){.exchange = exchange, .prompt = i, .id = loop->next_id++};
        lks_generation generation = lks_request_generation(&exchange->request, i);
        generation.id = ticket->id;
        generation.owner = ticket;
        lks_engine_submit(loop->pipeline->engine, &generation);
    }
    const lks_source *source = &loop->pipeline->source;
    if (source->submitted) {
        source->submitted(source->self, exchange->arrival.owner, loop->next_id - (int64_t)prompts,
                          prompts);
    }
    LKS_PUSH(&loop->delivery.exchanges, exchange);
}

static bool has_room(const lks_pipeline *pipeline) {
    return pipeline->source.impatient ? lks_engine_count(pipeline->engine).waiting < MOST_WAITING
                                      : lks_engine_has_room(pipeline->engine);
}

static void admit(step_loop *loop) {
    const lks_pipeline *pipeline = loop->pipeline;
    bool starving = lks_engine_count(pipeline->engine).waiting == 0;
    for (int i = 0; i < MOST_ADMISSIONS && has_room(pipeline); i++) {
        lks_exchange *exchange =
            lks_intake_take(loop->intake, starving || pipeline->source.impatient);
        if (!exchange) {
            return;
        }
        submit(loop, exchange);
        starving &= exchange->request.prompts.count == 0;
    }
}

static lks_writer_state trade_with_writer(step_loop *loop) {
    lks_writer_state state = lks_writer_trade(loop->writer, &loop->delivery, &loop->cancellations,
                                              lks_now() + IDLE_SECONDS);
    for (size_t i = 0; i < loop->cancellations.count; i++) {
        const lks_cancellation *cancellation = &loop->cancellations.items[i];
        lks_engine_cancel(loop->pipeline->engine, cancellation->id, cancellation->choice);
    }
    loop->cancellations.count = 0;
    return state;
}

static lks_pipeline_outcome run_steps(step_loop *loop, lks_error *error) {
    const lks_pipeline *pipeline = loop->pipeline;
    bool draining = false;
    for (;;) {
        lks_watchdog_note_progress(pipeline->watchdog);
        lks_writer_state writer = trade_with_writer(loop);
        if (writer == LKS_WRITER_FAILED) {
            return LKS_PIPELINE_FAILED;
        }
        bool idle = !lks_engine_busy(pipeline->engine);
        if (idle && lks_intake_exhausted(loop->intake)) {
            return LKS_PIPELINE_FINISHED;
        }
        lks_pipeline_order order = pipeline->between_steps(pipeline->self);
        draining |= order == LKS_PIPELINE_DRAIN;
        if (order == LKS_PIPELINE_STOP || (draining && idle)) {
            return LKS_PIPELINE_STOPPED;
        }
        if (writer == LKS_WRITER_BEHIND) {
            continue;
        }
        if (idle) {
            lks_intake_wait(loop->intake, lks_now() + IDLE_SECONDS);
        }
        if (!draining) {
            admit(loop);
        }
        if (lks_engine_busy(pipeline->engine) &&
            !lks_engine_step(pipeline->engine, &loop->delivery.events, error)) {
            return LKS_PIPELINE_ENGINE_FAULT;
        }
    }
}

lks_pipeline_outcome lks_pipeline_run(const lks_pipeline *pipeline, lks_error *error) {
    step_loop loop = {
        .pipeline = pipeline,
        .intake = lks_intake_start(pipeline->api, &pipeline->source),
        .writer = lks_writer_start(pipeline->api, &pipeline->sink),
    };
    lks_activity before = lks_watchdog_expect(pipeline->watchdog, LKS_STEPPING);
    lks_pipeline_outcome outcome = run_steps(&loop, error);
    lks_watchdog_expect(pipeline->watchdog, before);

    /* The writer goes first: after a signal there may be little time to save what has finished. */
    lks_writer_trade(loop.writer, &loop.delivery, &loop.cancellations, lks_now());
    lks_error sink_error;
    lks_error source_error;
    bool sink_sound = lks_writer_stop(loop.writer, &sink_error);
    bool source_sound = lks_intake_stop(loop.intake, &pipeline->sink, &source_error);
    lks_delivery_free(&loop.delivery);
    free(loop.cancellations.items);
    if (outcome != LKS_PIPELINE_ENGINE_FAULT && !(sink_sound && source_sound)) {
        *error = sink_sound ? source_error : sink_error;
        return LKS_PIPELINE_FAILED;
    }
    return outcome;
}
