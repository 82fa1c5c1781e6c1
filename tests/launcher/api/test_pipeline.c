/* The pipeline's threads, around an engine that is scripted here and so replaces the library's. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/clock.h"
#include "base/memory.h"
#include "launcher/api/pipeline.h"
#include "tests/launcher/api/byte_model.h"
#include "tests/testing.h"

enum {
    SEATS = 256,
    LOOK_AHEAD = 16384,
};

typedef struct {
    int64_t id;
    void *owner;
    int made, max_tokens;
    bool cancelled;
} sequence;

/* Writes "abc..." for each prompt, a letter a step. */
struct lks_engine {
    sequence running[SEATS];
    int count, steps, finished, cancelled;
    int fault_at; /* the step that fails, or 0 */
    int64_t last_seed;
};

bool lks_engine_has_room(const lks_engine *engine) {
    return engine->count < SEATS;
}

lks_engine_counts lks_engine_count(const lks_engine *engine) {
    return (lks_engine_counts){.running = engine->count};
}

bool lks_engine_busy(const lks_engine *engine) {
    return engine->count > 0;
}

void lks_engine_submit(lks_engine *engine, const lks_generation *generation) {
    /* The source counts seeds up, and calls that are alike keep their order. */
    assert_true((int64_t)generation->seed > engine->last_seed);
    engine->last_seed = (int64_t)generation->seed;
    engine->running[engine->count++] = (sequence){
        .id = generation->id, .owner = generation->owner, .max_tokens = generation->max_tokens};
}

void lks_engine_cancel(lks_engine *engine, int64_t id, int choice) {
    for (int i = 0; i < engine->count; i++) {
        engine->running[i].cancelled |= engine->running[i].id == id && choice == 0;
    }
}

bool lks_engine_step(lks_engine *engine, lks_events *events, lks_error *error) {
    for (int i = engine->count - 1; i >= 0; i--) {
        sequence *running = &engine->running[i];
        lks_event event = {.owner = running->owner, .kind = LKS_EVENT_TOKEN, .score = -1};
        event.token = 'a' + running->made++ % 26;
        LKS_PUSH(&events->events, event);
        if (running->cancelled || running->made == running->max_tokens) {
            event.kind = LKS_EVENT_FINISH;
            event.finish = running->cancelled ? LKS_FINISH_CANCELLED : LKS_FINISH_LENGTH;
            LKS_PUSH(&events->events, event);
            engine->finished++;
            engine->cancelled += running->cancelled;
            *running = engine->running[--engine->count];
        }
    }
    return ++engine->steps != engine->fault_at || LKS_FAIL(error, "the engine broke");
}

/* A source, a sink and the orders for one run. A count of 0 means never. */
typedef struct {
    int calls;
    const char *body;
    size_t key_length;
    int refuse_every;
    bool source_blocks, source_fails; /* after its calls */
    int sink_fails_at, sink_stalls_at;
    lks_pipeline_order order; /* given once any of the next three is reached */
    int order_at_step, order_at_flush, order_at_hook;

    lks_engine engine;
    lks_error error;
    char *key;
    char *returns; /* how often each call came back */
    atomic_int read, replies, flushes;
    atomic_bool interrupted, ordered;
    int refusals, drops, hooks, replies_at_flush;
    int64_t tokens;
} scene;

static lks_source_status next_call(void *self, lks_arrival *arrival, lks_error *error) {
    scene *run = self;
    if (run->read == run->calls) {
        while (run->source_blocks && !run->interrupted) {
            lks_sleep(0.001);
        }
        lks_error_set(error, "the source broke");
        return run->source_fails || run->source_blocks ? LKS_SOURCE_FAILED : LKS_SOURCE_ENDED;
    }
    int index = run->read++;
    arrival->owner = &run->returns[index];
    arrival->bytes = run->key_length;
    arrival->call.key = run->key;
    arrival->call.key_length = run->key_length;
    arrival->call.body = test_json(run->body ? run->body : "{'prompt': 'hi', 'max_tokens': 8}");
    json_object_set_new(arrival->call.body, "seed", json_integer(index + 1));
    if (run->refuse_every && index % run->refuse_every == 0) {
        arrival->refusal.code = "invalid_json";
    }
    return LKS_SOURCE_ARRIVED;
}

static void interrupt_source(void *self) {
    ((scene *)self)->interrupted = true;
}

static bool take_reply(void *self, void *owner, const lks_reply *reply, lks_error *error) {
    scene *run = self;
    ++*(char *)owner;
    run->refusals += reply->status == 400;
    run->tokens += reply->completion_tokens;
    int count = ++run->replies;
    while (count == run->sink_stalls_at && !run->ordered) {
        lks_sleep(0.001);
    }
    return count != run->sink_fails_at || LKS_FAIL(error, "the sink broke");
}

static bool take_flush(void *self, __attribute__((unused)) lks_error *error) {
    scene *run = self;
    run->replies_at_flush = run->replies;
    run->flushes++;
    return true;
}

static void take_drop(void *self, void *owner) {
    ((scene *)self)->drops++;
    ++*(char *)owner;
}

static lks_pipeline_order give_order(void *self) {
    scene *run = self;
    run->hooks++;
    if ((run->order_at_step && run->engine.steps >= run->order_at_step) ||
        (run->order_at_flush && run->flushes >= run->order_at_flush) ||
        (run->order_at_hook && run->hooks - run->engine.steps >= run->order_at_hook &&
         run->replies >= run->sink_stalls_at)) {
        run->ordered = true;
    }
    return run->ordered ? run->order : LKS_PIPELINE_GO_ON;
}

static void play(scene *run, lks_pipeline_outcome expected) {
    lks_api *api = byte_model();
    api->settings.max_model_len = 1 << 30;
    run->key = LKS_NEW(char, run->key_length);
    run->returns = LKS_NEW(char, run->calls);
    lks_pipeline pipeline = {
        .api = api,
        .engine = &run->engine,
        .source = {.self = run, .next = next_call, .interrupt = interrupt_source},
        .sink = {.self = run, .reply = take_reply, .flush = take_flush, .drop = take_drop},
        .between_steps = give_order,
        .self = run,
    };
    assert_int_equal(lks_pipeline_run(&pipeline, &run->error), expected);
    for (int i = 0; i < run->read; i++) {
        assert_int_equal(run->returns[i], 1);
    }
    if (!run->sink_fails_at) {
        assert_int_equal(run->replies - run->refusals, run->engine.finished);
        assert_int_equal(run->replies_at_flush, run->replies);
    }
    free(run->key);
    free(run->returns);
    lks_api_destroy(api);
}

TEST(every_call_gets_one_reply) {
    scene run = {.calls = 5000, .refuse_every = 5};
    play(&run, LKS_PIPELINE_FINISHED);
    assert_int_equal(run.refusals, 1000);
    assert_int_equal(run.tokens, 4000 * 8);
    play(&(scene){.calls = 0}, LKS_PIPELINE_FINISHED);
}

TEST(a_stop_string_cancels_the_choice) {
    scene run = {.calls = 300, .body = "{'prompt': 'hi', 'stop': 'cd', 'max_tokens': 100000000}"};
    play(&run, LKS_PIPELINE_FINISHED);
    assert_int_equal(run.engine.cancelled, 300);
    assert_int_equal(run.tokens, 300 * 4);
}

TEST(a_blocked_source_holds_up_neither_replies_nor_flushes_nor_the_end) {
    scene run = {
        .calls = 3, .source_blocks = true, .order = LKS_PIPELINE_DRAIN, .order_at_flush = 2};
    play(&run, LKS_PIPELINE_STOPPED);
    assert_int_equal(run.replies, 3);
}

TEST(draining_finishes_what_was_submitted) {
    scene run = {.calls = 100000, .order = LKS_PIPELINE_DRAIN, .order_at_step = 3};
    play(&run, LKS_PIPELINE_STOPPED);
    assert_int_equal(run.engine.count, 0);
    assert_in_range(run.replies, 1, SEATS);
    assert_in_range(run.drops, 0, LOOK_AHEAD);
}

TEST(large_calls_shorten_the_look_ahead) {
    scene run = {.calls = 100000, .key_length = 8 << 20};
    run.body = "{'prompt': 'hi', 'max_tokens': 100000000}";
    run.order = LKS_PIPELINE_STOP;
    run.order_at_flush = 2;
    play(&run, LKS_PIPELINE_STOPPED);
    assert_in_range(run.read, 1, SEATS + 512 / 8);
}

TEST(a_stop_or_a_fault_loses_nothing_that_finished) {
    scene stopped = {.calls = 100000, .order = LKS_PIPELINE_STOP, .order_at_step = 20};
    play(&stopped, LKS_PIPELINE_STOPPED);
    assert_int_equal(stopped.engine.steps, 20);
    scene faulty = {.calls = 100000, .engine.fault_at = 8};
    play(&faulty, LKS_PIPELINE_ENGINE_FAULT);
    assert_true(faulty.replies > 0);
    assert_string_equal(faulty.error.message, "the engine broke");
}

TEST(a_failing_source_or_sink_ends_the_run) {
    scene source = {.calls = 10, .source_fails = true};
    play(&source, LKS_PIPELINE_FAILED);
    assert_int_equal(source.replies, 10);
    assert_string_equal(source.error.message, "the source broke");
    scene sink = {.calls = 1000000, .sink_fails_at = 5};
    play(&sink, LKS_PIPELINE_FAILED);
    assert_int_equal(sink.replies, 5);
    assert_true(sink.read < sink.calls);
    assert_string_equal(sink.error.message, "the sink broke");
}

TEST(a_stalled_sink_stops_the_steps_but_not_the_orders) {
    scene run = {.calls = 1000000, .sink_stalls_at = 1, .order = LKS_PIPELINE_STOP};
    run.order_at_hook = 10;
    play(&run, LKS_PIPELINE_STOPPED);
    assert_true(run.read < 20000 + LOOK_AHEAD);
}

/* One core's time must be enough, which leaves the second to the real engine. */
TEST(text_keeps_up_with_250000_tokens_a_second) {
#ifdef __SANITIZE_ADDRESS__
    skip(); /* it would time the sanitizer, which unwinds the stack at every allocation */
#endif
    scene run = {.calls = 4000,
                 .body = "{'prompt': 'hi', 'stop': ['Q:', 'END'], 'max_tokens': 128}"};
    clock_t start = clock();
    play(&run, LKS_PIPELINE_FINISHED);
    double rate = (double)run.tokens * CLOCKS_PER_SEC / (double)(clock() - start);
    printf("%.0f tokens for each second of processor time\n", rate);
    assert_true(rate > 250000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_call_gets_one_reply),
        cmocka_unit_test(a_stop_string_cancels_the_choice),
        cmocka_unit_test(a_blocked_source_holds_up_neither_replies_nor_flushes_nor_the_end),
        cmocka_unit_test(draining_finishes_what_was_submitted),
        cmocka_unit_test(large_calls_shorten_the_look_ahead),
        cmocka_unit_test(a_stop_or_a_fault_loses_nothing_that_finished),
        cmocka_unit_test(a_failing_source_or_sink_ends_the_run),
        cmocka_unit_test(a_stalled_sink_stops_the_steps_but_not_the_orders),
        cmocka_unit_test(text_keeps_up_with_250000_tokens_a_second),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
