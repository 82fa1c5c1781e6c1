/* Answers a stream of calls with an engine, and keeps all work on text off the step loop:
 *
 *   reader thread      worker threads      the calling thread       writer thread
 *   source.next   ->   check, tokenize ->  submit, step, cancel ->  detokenize, sink.reply
 *
 * Calls are submitted in an order that suits the engine (intake.h), and replies come in the order
 * that they finish. */
#pragma once

#include "launcher/api/chunks.h"
#include "rank/engine.h"

/* What a source hands over. It arrives zeroed. */
typedef struct {
    void *owner;   /* comes back exactly once, in sink.reply or sink.drop */
    lks_call call; /* the pipeline takes the reference to `body`; `key` must live as `owner` does */
    size_t bytes;  /* the size of its text, which counts against the look-ahead */
    lks_refusal refusal; /* if `code` is set, the call is not read and this is its reply */
    lks_streaming streaming;
} lks_arrival;

typedef enum {
    LKS_SOURCE_ARRIVED,
    LKS_SOURCE_ENDED,
    LKS_SOURCE_FAILED, /* what arrived before is still answered */
} lks_source_status;

typedef struct {
    void *self;
    /* On the reader thread. It may block. */
    lks_source_status (*next)(void *self, lks_arrival *arrival, lks_error *error);
    /* On the calling thread, once no more calls are wanted: makes a `next` that blocks, now or
     * later, return soon with any status. NULL if `next` never blocks for long. */
    void (*interrupt)(void *self);
    /* On the calling thread, or NULL: a call has become `count` generations, with ids from `first`.
     * It may cancel them, now or between steps, and the call still gets its reply. */
    void (*submitted)(void *self, void *owner, int64_t first, size_t count);
    /* Someone waits for each call, so it is submitted at once, however much the engine has. */
    bool impatient;
    /* The seconds that the first calls may wait for later ones, to be ordered with them. */
    double head_start;
} lks_source;

/* Never called from two threads at once. After a false, there are only calls of `drop`. */
typedef struct {
    void *self;
    /* On the writer thread, for an arrival that is streamed. */
    void (*chunk)(void *self, void *owner, const lks_buffer *json);
    /* On the writer thread. The reply is valid only during the call. */
    bool (*reply)(void *self, void *owner, const lks_reply *reply, lks_error *error);
    /* On the writer thread: about twice a second, busy or idle, and after the last reply. It may
     * be NULL. */
    bool (*flush)(void *self, lks_error *error);
    /* On the calling thread, at the end of a run that was cut short: a call left unanswered. */
    void (*drop)(void *self, void *owner);
} lks_sink;

typedef enum {
    LKS_PIPELINE_GO_ON,
    LKS_PIPELINE_DRAIN, /* submit no more, and finish what the engine has; it cannot be undone */
    LKS_PIPELINE_STOP,  /* take no further step */
} lks_pipeline_order;

typedef struct {
    const lks_api *api;
    lks_engine *engine;
    lks_watchdog *watchdog; /* of the calling thread, or NULL */
    lks_source source;
    lks_sink sink;
    /* On the calling thread: before each step, and 20 times a second while there is none. */
    lks_pipeline_order (*between_steps)(void *self);
    void *self;
} lks_pipeline;

typedef enum {
    LKS_PIPELINE_FINISHED,     /* the source ended, and each of its calls has its reply */
    LKS_PIPELINE_STOPPED,      /* by order, before that */
    LKS_PIPELINE_FAILED,       /* the source or the sink did; the engine is sound */
    LKS_PIPELINE_ENGINE_FAULT, /* the caller must abort the world */
} lks_pipeline_outcome;

/* Runs on rank 0, on the thread that drives the engine. However it ends, every request that
 * finished has reached the sink and the threads are gone. `error` is set with the last two
 * outcomes. After any but the first, the engine must not be stepped again. */
lks_pipeline_outcome lks_pipeline_run(const lks_pipeline *pipeline, lks_error *error);
