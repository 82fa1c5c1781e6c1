/* Rank 0 sends each plan to the ranks of its replica, and an empty message to end the job. A
 * plan with masked rows is followed by its masks, once the step before it has been advanced. The
 * first rank of every other replica answers each plan with its samples. A message of one byte asks
 * a rank for its experts' tallies. */
#include "rank/engine.h"

#include "base/clock.h"
#include "base/memory.h"
#include "rank/link.h"
#include "rank/schedule/mask_pool.h"
#include "rank/schedule/router.h"

/* A rank that waits for a peer inside a step gives up at the stall timeout, and knows which peer it
 * was. Whoever waits for that step allows this many seconds more, for the better message to win. */
static const double STEP_GRACE = 2;

/* A replica's steps in flight. A follower keeps only its own replica's, and only their plans. */
typedef struct {
    lks_step steps[LKS_STEPS_IN_FLIGHT];
    int64_t launched, collected;
    lks_wait wait;        /* for the oldest */
    bool awaits_masks;    /* the newest does */
    lks_mask_pool *masks; /* on rank 0, from the first masks on */
} pipeline;

struct lks_engine {
    const lks_world *world;
    lks_runner *runner;
    lks_link *link;
    lks_layout layout;
    double stall_timeout;
    int depth;            /* steps that a replica may have in flight */
    pipeline *pipelines;  /* by replica */
    lks_router *router;   /* on rank 0 */
    lks_step **round;     /* by replica, while those that step together are planned */
    lks_expert_load load; /* on rank 0 */
    lks_buffer message;
    lks_plan_masks masks;
    LKS_ARRAY(lks_sample) samples; /* from another replica */
};

lks_engine *lks_engine_create(const lks_setup *setup, lks_error *error) {
    lks_runner *runner = lks_runner_create(setup, error);
    if (!runner) {
        return NULL;
    }
    const lks_settings *settings = setup->settings;
    lks_runner_report report = lks_runner_describe(runner);
    lks_engine *engine = LKS_NEW(lks_engine, 1);
    *engine = (lks_engine){
        .world = setup->world,
        .runner = runner,
        .link = lks_link_create(setup->world),
        .layout = report.layout,
        .stall_timeout = settings->collectives.stall_timeout,
        .depth = settings->async_scheduling ? LKS_STEPS_IN_FLIGHT : 1,
        .pipelines = LKS_NEW(pipeline, report.layout.dp),
        .round = LKS_NEW(lks_step *, report.layout.dp),
    };
    if (setup->world->rank == 0) {
        engine->router =
            lks_router_create(&report.capacity, report.layout.dp, settings->prefix_caching);
        const lks_architecture *model = setup->architecture;
        lks_feed_forward_description layer = lks_architecture_experts(model);
        engine->load = lks_expert_load_create(lks_count_expert_layers(model, model->layer_count),
                                              layer.experts, layer.top_k, setup->world->size);
    }
    return engine;
}

/* ---- Steps in flight, and waiting for them ---- */

static int in_flight(const pipeline *line) {
    return (int)(line->launched - line->collected);
}

static lks_step *next_step(pipeline *line) {
    return &line->steps[line->launched % LKS_STEPS_IN_FLIGHT];
}

static lks_step *oldest_step(pipeline *line) {
    return &line->steps[line->collected % LKS_STEPS_IN_FLIGHT];
}

static void note_launch(pipeline *line) {
    line->awaits_masks = lks_plan_has_masks(&next_step(line)->plan);
    if (line->launched++ == line->collected) {
        line->wait = lks_wait_start();
    }
}

static bool oldest_awaits_masks(const pipeline *line) {
    return line->awaits_masks && in_flight(line) == 1;
}

static void note_masks(pipeline *line) {
    if (oldest_awaits_masks(line)) {
        line->wait = lks_wait_start();
    }
    line->awaits_masks = false;
}

static void note_collection(pipeline *line) {
    line->collected++;
    line->wait = lks_wait_start();
}

/* For after a poll that found the oldest step of `rank` unfinished. */
static bool check_for_stall(const lks_engine *engine, pipeline *line, int rank, lks_error *error) {
    double grace = engine->layout.tp > 1 || engine->layout.ep ? STEP_GRACE : 0;
    if (lks_wait_seconds(&line->wait) > engine->stall_timeout + grace) {
        return LKS_FAIL(error,
                        "rank %d has not finished a step in %g seconds; if steps really take that "
                        "long, raise --stall-timeout",
                        rank, engine->stall_timeout);
    }
    return true;
}

/* Between two polls. These waits have their own limits, which know whom they wait for. */
static void keep_waiting(const lks_engine *engine, double waited) {
    lks_watchdog_note_progress(engine->world->watchdog);
    lks_back_off(waited);
}

/* Waits until everything sent to `ranks` has left. */
static bool flush(lks_engine *engine, lks_range ranks, lks_error *error) {
    lks_wait wait = lks_wait_start();
    for (int rank; (rank = lks_link_unsent(engine->link, ranks)) >= 0;) {
        if (lks_wait_seconds(&wait) > engine->stall_timeout) {
            return LKS_FAIL(error, "rank %d has taken no message for %g seconds (--stall-timeout)",
                            rank, engine->stall_timeout);
        }
        keep_waiting(engine, wait.seconds);
    }
    return true;
}

/* ---- Samples as a message: most rows need only the token, which comes first ---- */

static size_t sample_bytes(const lks_sample_row *row) {
    return row->logprobs >= 0 ? sizeof(lks_sample) : offsetof(lks_sample, logprob);
}

static void pack_samples(const lks_plan *plan, const lks_sample *samples, lks_buffer *message) {
    lks_buffer_truncate(message, 0);
    for (size_t i = 0; i < plan->rows.count; i++) {
        lks_buffer_append(message, &samples[i], sample_bytes(&plan->rows.items[i]));
    }
}

static void unpack_samples(const lks_plan *plan, const char *message, lks_sample *samples) {
    for (size_t i = 0; i < plan->rows.count; i++) {
        size_t bytes = sample_bytes(&plan->rows.items[i]);
        memcpy(&samples[i], message, bytes);
        message += bytes;
    }
}

/* ---- The other ranks ---- */

static bool answer_step(lks_engine *engine, pipeline *line, lks_error *error) {
    const lks_sample *samples = lks_runner_collect(engine->runner, error);
    if (!samples) {
        return false;
    }
    if (engine->world->rank % engine->layout.tp == 0) {
        pack_samples(&oldest_step(line)->plan, samples, &engine->message);
        lks_link_send(engine->link, (lks_range){.first = 0, .count = 1}, &engine->message);
    }
    note_collection(line);
    return true;
}

/* With no step that can run there is no limit on the wait: rank 0 may have no work, or be busy. */
static bool follow(lks_engine *engine, lks_error *error) {
    int rank = engine->world->rank;
    pipeline *line = &engine->pipelines[rank / engine->layout.tp];
    bool dismissed = false;
    while (!dismissed || in_flight(line) > 0) {
        if (in_flight(line) > 0 && lks_runner_ready(engine->runner)) {
            if (!answer_step(engine, line, error)) {
                return false;
            }
            continue;
        }
        bool has_room = !dismissed && (in_flight(line) < LKS_STEPS_IN_FLIGHT || line->awaits_masks);
        const lks_buffer *message = has_room ? lks_link_receive(engine->link, 0) : NULL;
        if (!message) {
            if (in_flight(line) > 0 && !oldest_awaits_masks(line) &&
                !check_for_stall(engine, line, rank, error)) {
                return false;
            }
            keep_waiting(engine, lks_wait_seconds(&line->wait));
        } else if (line->awaits_masks) {
            lks_plan_masks_unpack(&engine->masks, message->data);
            lks_runner_mask(engine->runner, &engine->masks);
            note_masks(line);
        } else if (message->length == 0) {
            dismissed = true;
        } else if (message->length == 1) {
            if (!lks_runner_tally_experts(engine->runner, &engine->message, error)) {
                return false;
            }
            lks_link_send(engine->link, (lks_range){.first = 0, .count = 1}, &engine->message);
        } else {
            lks_plan_unpack(&next_step(line)->plan, message->data);
            lks_runner_launch(engine->runner, &next_step(line)->plan);
            note_launch(line);
        }
    }
    return flush(engine, (lks_range){.first = 0, .count = 1}, error);
}

void lks_engine_follow(lks_engine *engine) {
    lks_error error;
    engine->pipelines[engine->world->rank / engine->layout.tp].wait = lks_wait_start();
    lks_activity before = lks_watchdog_expect(engine->world->watchdog, LKS_STEPPING);
    if (!follow(engine, &error)) {
        lks_world_abort(engine->world, &error);
    }
    lks_watchdog_expect(engine->world->watchdog, before);
}

/* ---- Rank 0 ---- */

static lks_range followers_in(const lks_engine *engine, int replica) {
    int tp = engine->layout.tp;
    return replica > 0 ? (lks_range){replica * tp, tp} : (lks_range){1, tp - 1};
}

static bool launch(lks_engine *engine, int replica, lks_error *error) {
    pipeline *line = &engine->pipelines[replica];
    const lks_plan *plan = &next_step(line)->plan;
    int tp = engine->layout.tp;
    lks_range followers = followers_in(engine, replica);
    if (followers.count > 0) {
        lks_plan_pack(plan, &engine->message);
        lks_link_send(engine->link, followers, &engine->message);
    }
    if (replica == 0) {
        /* A launch can wait for its peers (the CPU runs the step, and a GPU's queue fills up), and
         * a large plan would not reach them meanwhile. */
        lks_range peers = {1, (lks_layout_in_step(engine->layout) ? engine->world->size : tp) - 1};
        if (!flush(engine, peers, error)) {
            return false;
        }
        lks_runner_launch(engine->runner, plan);
    }
    if (!lks_layout_in_step(engine->layout)) {
        lks_expert_load_note_step(&engine->load, (int64_t)plan->tokens.count);
    }
    note_launch(line);
    return true;
}

/* Lets each step go on that has been waiting for the tokens of the one before it. On a GPU its
 * forward pass is running meanwhile. */
static bool supply_masks(lks_engine *engine, lks_error *error) {
    for (int replica = engine->layout.dp - 1; replica >= 0; replica--) {
        pipeline *line = &engine->pipelines[replica];
        if (!oldest_awaits_masks(line)) {
            continue;
        }
        if (!line->masks) {
            line->masks = lks_mask_pool_create(lks_engine_describe(engine).capacity.step_rows);
        }
        lks_mask_pool_fill(line->masks, oldest_step(line), &engine->masks);
        lks_range followers = followers_in(engine, replica);
        if (followers.count > 0) {
            lks_plan_masks_pack(&engine->masks, &engine->message);
            lks_link_send(engine->link, followers, &engine->message);
        }
        if (replica == 0) {
            if (!flush(engine, followers, error)) {
                return false;
            }
            lks_runner_mask(engine->runner, &engine->masks);
        }
        note_masks(line);
    }
    return true;
}

/* Every replica launches, with an empty plan if need be, since its experts serve the others. */
static bool launch_together(lks_engine *engine, lks_error *error) {
    for (int replica = 0; replica < engine->layout.dp; replica++) {
        if (in_flight(&engine->pipelines[replica]) >= engine->depth) {
            return true;
        }
        engine->round[replica] = next_step(&engine->pipelines[replica]);
    }
    if (!lks_router_plan_round(engine->router, engine->round)) {
        return true;
    }
    int64_t tokens = 0;
    for (int replica = engine->layout.dp - 1; replica >= 0; replica--) {
        tokens += (int64_t)engine->round[replica]->plan.tokens.count;
        if (!launch(engine, replica, error)) {
            return false;
        }
    }
    lks_expert_load_note_step(&engine->load, tokens);
    return true;
}

/* The pace of the replicas is decided here alone: unless they share experts, each steps whenever it
 * has work and room. Rank 0's own goes last, so that the others are not kept waiting while it
 * launches. */
static bool launch_round(lks_engine *engine, lks_error *error) {
    if (lks_layout_in_step(engine->layout)) {
        return launch_together(engine, error);
    }
    for (int replica = engine->layout.dp - 1; replica >= 0; replica--) {
        pipeline *line = &engine->pipelines[replica];
        if (in_flight(line) < engine->depth) {
            lks_router_plan(engine->router, replica, next_step(line));
            if (next_step(line)->plan.chunks.count > 0 && !launch(engine, replica, error)) {
                return false;
            }
        }
    }
    return true;
}

/* Sets `samples` to those of the replica's oldest step, or to NULL if they are not there yet. */
static bool poll_replica(lks_engine *engine, int replica, const lks_sample **samples,
                         lks_error *error) {
    pipeline *line = &engine->pipelines[replica];
    int rank = replica * engine->layout.tp;
    if (replica == 0 && lks_runner_ready(engine->runner)) {
        *samples = lks_runner_collect(engine->runner, error);
        return *samples != NULL;
    }
    const lks_buffer *message = replica > 0 ? lks_link_receive(engine->link, rank) : NULL;
    if (!message) {
        *samples = NULL;
        return check_for_stall(engine, line, rank, error);
    }
    const lks_plan *plan = &oldest_step(line)->plan;
    LKS_RESERVE(&engine->samples, plan->rows.count);
    unpack_samples(plan, message->data, engine->samples.items);
    *samples = engine->samples.items;
    return true;
}

static bool any_in_flight(const lks_engine *engine) {
    for (int replica = 0; replica < engine->layout.dp; replica++) {
        if (in_flight(&engine->pipelines[replica]) > 0) {
            return true;
        }
    }
    return false;
}

/* Waits for a step to end, and takes one from every replica that has ended one by then. */
static bool collect_round(lks_engine *engine, lks_error *error) {
    double start = lks_now();
    for (;;) {
        bool collected = false;
        for (int replica = 0; replica < engine->layout.dp; replica++) {
            pipeline *line = &engine->pipelines[replica];
            const lks_sample *samples = NULL;
            if (in_flight(line) > 0 && !poll_replica(engine, replica, &samples, error)) {
                return false;
            }
            if (samples) {
                lks_scheduler_advance(lks_router_scheduler(engine->router, replica),
                                      oldest_step(line), samples);
                note_collection(line);
                collected = true;
            }
        }
        if (collected) {
            return supply_masks(engine, error);
        }
        keep_waiting(engine, lks_now() - start);
    }
}

static bool drain(lks_engine *engine, lks_error *error) {
    while (any_in_flight(engine)) {
        if (!collect_round(engine, error)) {
            return false;
        }
    }
    return true;
}

static bool step(lks_engine *engine, lks_error *error) {
    for (int round = 0; round < engine->depth; round++) {
        if (!launch_round(engine, error) || !supply_masks(engine, error)) {
            return false;
        }
    }
    if (any_in_flight(engine) && !collect_round(engine, error)) {
        return false;
    }
    /* An idle engine is not polled, so it must leave no step that still needs messages moved. */
    return lks_router_ledger(engine->router)->open || drain(engine, error);
}

bool lks_engine_step(lks_engine *engine, lks_events *events, lks_error *error) {
    lks_activity before = lks_watchdog_expect(engine->world->watchdog, LKS_STEPPING);
    bool ok = step(engine, error);
    lks_watchdog_expect(engine->world->watchdog, before);
    lks_ledger_deliver(lks_router_ledger(engine->router), events);
    return ok;
}

/* Waits for the answer of a rank that has been asked for its tallies. */
static const lks_buffer *receive_tallies(lks_engine *engine, int rank, lks_error *error) {
    if (rank == 0) {
        bool ok = lks_runner_tally_experts(engine->runner, &engine->message, error);
        return ok ? &engine->message : NULL;
    }
    const lks_buffer *message = NULL;
    for (lks_wait wait = lks_wait_start(); !(message = lks_link_receive(engine->link, rank));) {
        if (lks_wait_seconds(&wait) > engine->stall_timeout) {
            lks_error_set(error, "rank %d has not answered for %g seconds (--stall-timeout)", rank,
                          engine->stall_timeout);
            break;
        }
        keep_waiting(engine, wait.seconds);
    }
    return message;
}

const lks_expert_load *lks_engine_expert_load(lks_engine *engine) {
    lks_expert_load *load = &engine->load;
    lks_error error;
    if (load->experts == 0) {
        return NULL;
    }
    if (!drain(engine, &error)) {
        lks_world_abort(engine->world, &error);
    }
    lks_link_send(engine->link, (lks_range){1, load->ranks - 1},
                  &(lks_buffer){.data = "?", .length = 1});
    lks_expert_load_clear(load);
    for (int rank = 0; rank < load->ranks; rank++) {
        const lks_buffer *tallies = receive_tallies(engine, rank, &error);
        if (!tallies) {
            lks_world_abort(engine->world, &error);
        }
        lks_expert_placement placement =
            lks_place_experts(load->experts, engine->layout.ep, engine->layout.tp, rank,
                              load->ranks, engine->layout.in_tree);
        lks_expert_load_add(load, rank, &placement, (const uint64_t *)tallies->data);
    }
    return load;
}

static void dismiss_followers(lks_engine *engine) {
    lks_range followers = {.first = 1, .count = engine->world->size - 1};
    lks_error error;
    if (!drain(engine, &error)) {
        lks_world_abort(engine->world, &error);
    }
    lks_link_send(engine->link, followers, &(lks_buffer){0});
    if (!flush(engine, followers, &error)) {
        lks_world_abort(engine->world, &error);
    }
}

void lks_engine_destroy(lks_engine *engine) {
    if (engine->router) {
        dismiss_followers(engine);
        lks_router_destroy(engine->router);
        lks_expert_load_free(&engine->load);
    }
    for (int replica = 0; replica < engine->layout.dp; replica++) {
        for (int i = 0; i < LKS_STEPS_IN_FLIGHT; i++) {
            lks_step_free(&engine->pipelines[replica].steps[i]);
        }
        lks_mask_pool_destroy(engine->pipelines[replica].masks);
    }
    lks_link_destroy(engine->link);
    lks_runner_destroy(engine->runner);
    lks_buffer_free(&engine->message);
    lks_plan_masks_free(&engine->masks);
    free(engine->samples.items);
    free(engine->round);
    free(engine->pipelines);
    free(engine);
}

lks_runner_report lks_engine_describe(const lks_engine *engine) {
    return lks_runner_describe(engine->runner);
}

lks_engine_counts lks_engine_count(const lks_engine *engine) {
    const lks_ledger *ledger = lks_router_ledger(engine->router);
    lks_scheduler_counts now = lks_router_count(engine->router);
    lks_engine_counts counts = {
        .preemptions = ledger->preemptions,
        .swaps = ledger->swaps,
        .prompt_tokens = ledger->prompt_tokens,
        .cached_tokens = ledger->cached_tokens,
        .generated_tokens = ledger->generated_tokens,
        .encoded_images = ledger->encoded_images,
        .waiting = now.waiting,
        .running = now.running,
        .free_pages = now.free_pages,
    };
    for (int replica = 0; replica < engine->layout.dp; replica++) {
        counts.steps += engine->pipelines[replica].collected;
    }
    return counts;
}

bool lks_engine_has_room(const lks_engine *engine) {
    return lks_router_has_room(engine->router);
}

void lks_engine_submit(lks_engine *engine, const lks_generation *generation) {
    lks_router_submit(engine->router, generation);
}

void lks_engine_cancel(lks_engine *engine, int64_t id, int choice) {
    lks_router_cancel(engine->router, id, choice);
}

bool lks_engine_busy(const lks_engine *engine) {
    const lks_ledger *ledger = lks_router_ledger(engine->router);
    return ledger->open || ledger->outbox.events.count > 0;
}
