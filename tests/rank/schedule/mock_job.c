#include "tests/rank/schedule/mock_job.h"

#include "base/memory.h"

void mock_job_start(mock_job *job) {
    job->router = lks_router_create(&job->capacity, job->replicas, job->prefix_caching);
    for (int i = 0; i < job->replicas; i++) {
        job->lanes[i].replica = mock_replica_create(&job->capacity);
        for (int step = 0; step < LKS_STEPS_IN_FLIGHT; step++) {
            job->lanes[i].held[step] =
                LKS_NEW(bool, job->capacity.group_count * job->capacity.pages);
        }
    }
}

mock_request *mock_job_submit(mock_job *job, lks_generation generation) {
    mock_request *request = LKS_NEW(mock_request, 1);
    generation.id = (int64_t)job->requests.count;
    generation.owner = request;
    request->copy = lks_request_create(&generation);
    request->choices = LKS_NEW(mock_choice, generation.choices);
    mock_choice start = {0};
    for (int i = 0; i < generation.prompt_tokens; i++) {
        start.context = mock_extend(start.context, generation.prompt[i]);
        start.history[generation.prompt[i]] = LKS_HISTORY_IN_PROMPT;
    }
    for (int i = 0; i < generation.choices; i++) {
        request->choices[i] = start;
    }
    LKS_PUSH(&job->requests, request);
    job->unfinished += generation.choices;
    lks_router_submit(job->router, &generation);
    return request;
}

void mock_job_cancel(mock_job *job, int64_t id, int choice) {
    mock_request *request = job->requests.items[id];
    for (int i = 0; i < request->copy->generation.choices; i++) {
        request->choices[i].cancelled |= choice == i || choice == LKS_ALL_CHOICES;
    }
    lks_router_cancel(job->router, id, choice);
}

static lks_sample expected_sample(const mock_request *request, int index) {
    const lks_generation *generation = &request->copy->generation;
    const mock_choice *choice = &request->choices[index];
    float biases[MOCK_VOCABULARY] = {0};
    for (int i = 0; i < generation->bias_count; i++) {
        biases[generation->biases[i].token] = generation->biases[i].bias;
    }
    for (int i = 0; i < generation->stop_token_count; i++) {
        if (choice->generated < generation->min_tokens) {
            biases[generation->stop_tokens[i]] = -INFINITY;
        }
    }
    lks_sample_row row = {
        .sampling = generation->sampling,
        .forced_token = LKS_NO_TOKEN,
        .logprobs = generation->logprobs,
        .noise_key =
            lks_noise_key(generation->seed + index, generation->prompt_tokens + choice->generated),
    };
    return mock_sample(choice->context, &row, biases, choice->history);
}

static void check_scores_are_complete(const mock_request *request) {
    const lks_generation *generation = &request->copy->generation;
    if (generation->prompt_logprobs >= 0 && !request->choices[0].cancelled) {
        assert_int_equal(request->scores, generation->prompt_tokens - 1);
    }
}

static void check_score(mock_request *request, const lks_event *event, const lks_sample *score) {
    const lks_generation *generation = &request->copy->generation;
    assert_int_equal(event->choice, 0);
    assert_true(generation->prompt_logprobs >= 0 &&
                request->scores + 1 < generation->prompt_tokens);
    request->scored_context =
        mock_extend(request->scored_context, generation->prompt[request->scores++]);
    lks_sample_row row = {
        .forced_token = generation->prompt[request->scores],
        .logprobs = generation->prompt_logprobs,
    };
    assert_int_equal(event->token, row.forced_token);
    assert_true(score &&
                score->rank == mock_sample(request->scored_context, &row, NULL, NULL).rank);
}

static void check_token(mock_request *request, const lks_event *event, const lks_sample *score) {
    const lks_generation *generation = &request->copy->generation;
    mock_choice *choice = &request->choices[event->choice];
    check_scores_are_complete(request);
    assert_false(choice->stopped || choice->cancelled);
    assert_true(choice->generated < generation->max_tokens);
    lks_sample expected = expected_sample(request, event->choice);
    assert_int_equal(event->token, expected.token);
    assert_true(generation->logprobs < 0 ? !score : score && score->rank == expected.rank);
    choice->context = mock_extend(choice->context, event->token);
    choice->history[event->token]++;
    choice->generated++;
    for (int i = 0; i < generation->stop_token_count; i++) {
        choice->stopped |= event->token == generation->stop_tokens[i];
    }
}

static void check_finish(mock_request *request, const lks_event *event) {
    const lks_generation *generation = &request->copy->generation;
    mock_choice *choice = &request->choices[event->choice];
    choice->finished = true;
    request->cached_tokens = event->cached_tokens;
    assert_in_range(event->cached_tokens, 0, generation->prompt_tokens - 1);
    if (event->finish == LKS_FINISH_CANCELLED) {
        assert_true(choice->cancelled);
        return;
    }
    check_scores_are_complete(request);
    if (choice->stopped) {
        assert_int_equal(event->finish, LKS_FINISH_STOP);
    } else if (choice->generated == generation->max_tokens) {
        assert_int_equal(event->finish, LKS_FINISH_LENGTH);
    } else {
        assert_int_equal(event->finish, LKS_FINISH_NO_TOKEN);
        assert_int_equal(expected_sample(request, event->choice).token, LKS_NO_TOKEN);
    }
}

static void check_events(mock_job *job) {
    lks_events events = {0};
    LKS_PUSH(&events.scores, (lks_sample){0}); /* delivery must allow for what is there already */
    lks_ledger_deliver(lks_router_ledger(job->router), &events);
    for (size_t i = 0; i < events.events.count; i++) {
        const lks_event *event = &events.events.items[i];
        const lks_sample *score = event->score >= 0 ? &events.scores.items[event->score] : NULL;
        mock_request *request = event->owner;
        assert_false(request->choices[event->choice].finished);
        if (event->kind == LKS_EVENT_PROMPT_SCORE) {
            check_score(request, event, score);
        } else if (event->kind == LKS_EVENT_TOKEN) {
            check_token(request, event, score);
            job->generated_tokens++;
        } else {
            check_finish(request, event);
            job->unfinished--;
        }
    }
    free(events.events.items);
    free(events.scores.items);
}

static void launch(mock_job *job, int replica) {
    mock_lane *lane = &job->lanes[replica];
    int flight = lane->launched++ % LKS_STEPS_IN_FLIGHT;
    lane->tokens += (int64_t)lane->steps[flight].plan.tokens.count;
    const lks_pools *pools = lks_scheduler_pools(lks_router_scheduler(job->router, replica));
    for (int group = 0; group < job->capacity.group_count; group++) {
        bool *held = lane->held[flight] + group * job->capacity.pages;
        for (int page = 0; page < lks_pool_pages(&job->capacity, group); page++) {
            held[page] = pools->groups[group].pages[page].users > 0;
        }
    }
}

/* Returns false if some replica has no room for a step, or none has work. */
static bool launch_round(mock_job *job) {
    lks_step *steps[MOCK_MAX_REPLICAS];
    for (int replica = 0; replica < job->replicas; replica++) {
        mock_lane *lane = &job->lanes[replica];
        if (lane->launched - lane->collected == job->depth) {
            return false;
        }
        steps[replica] = &lane->steps[lane->launched % LKS_STEPS_IN_FLIGHT];
    }
    if (!lks_router_plan_round(job->router, steps)) {
        return false;
    }
    for (int replica = 0; replica < job->replicas; replica++) {
        const lks_plan *plan = &steps[replica]->plan;
        assert_int_equal(plan->largest_in_round, steps[0]->plan.largest_in_round);
        assert_true(plan->largest_in_round >= lks_plan_size(plan));
        launch(job, replica);
    }
    return true;
}

static bool any_in_flight(const mock_job *job) {
    bool any = false;
    for (int replica = 0; replica < job->replicas; replica++) {
        any |= job->lanes[replica].launched > job->lanes[replica].collected;
    }
    return any;
}

void mock_job_step(mock_job *job, int replica) {
    mock_lane *lane = &job->lanes[replica];
    for (bool more = job->in_step; more;) {
        more = launch_round(job);
    }
    while (!job->in_step && lane->launched - lane->collected < job->depth) {
        lks_step *step = &lane->steps[lane->launched % LKS_STEPS_IN_FLIGHT];
        lks_router_plan(job->router, replica, step);
        if (step->plan.chunks.count == 0) {
            assert_int_equal(step->plan.page_updates.count + step->plan.rows.count +
                                 step->plan.swaps_out.count,
                             0);
            break;
        }
        launch(job, replica);
    }
    lks_scheduler *scheduler = lks_router_scheduler(job->router, replica);
    if (lane->launched > lane->collected) {
        int flight = lane->collected++ % LKS_STEPS_IN_FLIGHT;
        lks_step *step = &lane->steps[flight];
        lks_sample *samples = LKS_NEW(lks_sample, step->plan.rows.count);
        if (lks_plan_size(&step->plan) > 0) {
            mock_replica_run(lane->replica, &step->plan, lane->held[flight], samples);
        }
        lks_scheduler_advance(scheduler, step, samples);
        free(samples);
    } else if (!job->in_step || !any_in_flight(job)) {
        /* A replica that has work never stands still, but to wait for those in step with it. */
        lks_scheduler_counts counts = lks_scheduler_count(scheduler);
        assert_int_equal(counts.waiting + counts.running, 0);
    }
    check_events(job);
}

void mock_job_run(mock_job *job) {
    for (int round = 0; job->unfinished > 0; round++) {
        assert_true(round < 1000000);
        mock_job_step(job, round % job->replicas);
    }
    const lks_ledger *ledger = lks_router_ledger(job->router);
    lks_scheduler_counts counts = lks_router_count(job->router);
    assert_null(ledger->open);
    assert_int_equal(ledger->generated_tokens, job->generated_tokens);
    assert_int_equal(counts.waiting + counts.running, 0);
    assert_int_equal(counts.free_pages, job->replicas * (job->capacity.pages - 1));
    assert_int_equal(counts.load, 0);
    assert_null(ledger->demand.prefixes);
    assert_true(lks_router_has_room(job->router));
}

void mock_job_free(mock_job *job) {
    for (int i = 0; i < job->replicas; i++) {
        for (int step = 0; step < LKS_STEPS_IN_FLIGHT; step++) {
            lks_step_free(&job->lanes[i].steps[step]);
            free(job->lanes[i].held[step]);
        }
        mock_replica_destroy(job->lanes[i].replica);
    }
    lks_router_destroy(job->router);
    for (size_t i = 0; i < job->requests.count; i++) {
        lks_request_destroy(job->requests.items[i]->copy);
        free(job->requests.items[i]->choices);
        free(job->requests.items[i]);
    }
    free(job->requests.items);
}
