/* Random jobs on tiny caches. The mock job checks every event, and the mock replicas every plan. */
#include "rank/schedule/pages.h"
#include "tests/rank/schedule/mock_job.h"

enum {
    SEEDS = 2000,
    REQUESTS = 30,
    LONGEST = 130,
};

static bool one_in(test_random *random, int odds) {
    return random_below(random, odds) == 0;
}

/* Half the models have one group without a window. A pool may be as small as one window. */
static void add_random_groups(test_random *random, lks_capacity *capacity) {
    bool windows = one_in(random, 2);
    capacity->group_count = windows ? 1 + random_below(random, 3) : 1;
    for (int index = 0; windows && index < capacity->group_count; index++) {
        lks_cache_group *group = &capacity->groups[index];
        if (index > 0 || one_in(random, 2)) {
            group->window = 2 + random_below(random, one_in(random, 2) ? 18 : 60);
        }
        if (index > 0) {
            group->most_pages = 1 + lks_most_pages_seen(*group) + random_below(random, 12);
        } else if (group->window && capacity->group_count == 1) {
            capacity->pages = 1 + lks_most_pages_seen(*group) + random_below(random, 12);
        }
    }
}

/* States may be fewer than slots, and the swap space too small for some sequences. */
static void add_random_states_and_swap(test_random *random, lks_capacity *capacity) {
    capacity->states = one_in(random, 2) ? 2 + random_below(random, 2 * capacity->slots + 8) : 0;
    capacity->swap.bytes = one_in(random, 2) ? MOCK_PAGE_BYTES * random_below(random, 40) : 0;
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        capacity->swap.page_bytes[pool] = MOCK_PAGE_BYTES;
    }
    capacity->swap.copy_cost = random_below(random, 4);
}

static lks_capacity random_capacity(test_random *random) {
    int max_model_len = 2 + random_below(random, LONGEST - 1);
    int slots = 1 + random_below(random, 12);
    lks_capacity capacity = {
        .max_model_len = max_model_len,
        .slots = slots,
        .step_tokens = slots + random_below(random, one_in(random, 2) ? 8 : 150),
        .step_rows = slots + random_below(random, one_in(random, 2) ? 2 : 40),
        .pages =
            1 + lks_pages_for(max_model_len) + random_below(random, one_in(random, 3) ? 40 : 6),
    };
    add_random_groups(random, &capacity);
    add_random_states_and_swap(random, &capacity);
    return capacity;
}

/* Prompts start as one of a few texts, so they share prefixes of any length. Their tails come from
 * the same texts, so equal pages turn up after different prefixes. */
static void write_prompt(test_random *random, int32_t *prompt, int tokens) {
    int turn = random_below(random, 2 * tokens);
    uint64_t texts[2] = {random_below(random, 3), random_below(random, 3)};
    for (int i = 0; i < tokens; i++) {
        prompt[i] = (int32_t)(lks_random(texts[i > turn], (uint64_t)i) % MOCK_VOCABULARY);
    }
}

static void submit_random(mock_job *job, test_random *random) {
    int limit = job->capacity.max_model_len;
    int prompt_tokens = 1 + random_below(random, limit);
    if (one_in(random, 4)) {
        prompt_tokens = (int)lks_min(limit, lks_round_up(prompt_tokens, LKS_PAGE_TOKENS));
    }
    int32_t prompt[LONGEST];
    write_prompt(random, prompt, prompt_tokens);
    int32_t stop_tokens[] = {random_below(random, 4), random_below(random, 4)};
    bool forbids_all = one_in(random, 20);
    lks_logit_edit biases[MOCK_VOCABULARY];
    for (int token = 0; token < MOCK_VOCABULARY; token++) {
        biases[token] = (lks_logit_edit){token, forbids_all ? -INFINITY : 0.02f};
    }
    int max_tokens = one_in(random, 10) ? 0 : random_below(random, limit - prompt_tokens + 1);
    lks_generation generation = {
        .prompt = prompt,
        .prompt_tokens = prompt_tokens,
        .choices = one_in(random, 3) ? 1 + random_below(random, 2 * job->capacity.slots) : 1,
        .max_tokens = max_tokens,
        .min_tokens = one_in(random, 3) ? random_below(random, max_tokens + 1) : 0,
        .sampling = {.temperature = one_in(random, 2),
                     .repetition_penalty = 1,
                     .presence_penalty = one_in(random, 3)},
        .seed = random_bits(random),
        .stop_tokens = stop_tokens,
        .stop_token_count = random_below(random, 3),
        .biases = biases,
        .bias_count = forbids_all ? MOCK_VOCABULARY : random_below(random, 4),
        .logprobs = random_below(random, 3) - 1,
        .prompt_logprobs = one_in(random, 3) ? random_below(random, 2) : -1,
    };
    mock_job_submit(job, generation);
}

static void cancel_random(mock_job *job, test_random *random) {
    int id = random_below(random, (int)job->requests.count);
    int choices = job->requests.items[id]->copy->generation.choices;
    mock_job_cancel(job, id, random_below(random, choices + 1) - 1);
}

/* Requests arrive, replicas step and cancels come in a random order. */
static void start_random_job(mock_job *job, uint64_t seed, int turns) {
    test_random random = {.key = seed};
    *job = (mock_job){
        .capacity = random_capacity(&random),
        .replicas = 1 + (int)(seed / 4 % MOCK_MAX_REPLICAS),
        .depth = seed & 1 ? LKS_STEPS_IN_FLIGHT : 1,
        .prefix_caching = seed & 2,
        .in_step = seed / 4 / MOCK_MAX_REPLICAS % 2,
    };
    mock_job_start(job);
    int cancel_odds = one_in(&random, 2) ? 4 : 100;
    submit_random(job, &random);
    for (int turn = 0; turn < turns; turn++) {
        while (job->requests.count < REQUESTS && one_in(&random, 3)) {
            submit_random(job, &random);
        }
        mock_job_step(job, random_below(&random, job->replicas));
        if (one_in(&random, cancel_odds)) {
            cancel_random(job, &random);
        }
    }
}

TEST(every_answer_is_the_models_own) {
    int64_t preemptions = 0;
    int64_t cached_tokens = 0;
    int64_t swaps = 0;
    int64_t snapshot_tokens = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        mock_job job;
        start_random_job(&job, seed, 300);
        mock_job_run(&job);
        const lks_ledger *ledger = lks_router_ledger(job.router);
        assert_true(job.prefix_caching || ledger->cached_tokens == 0);
        preemptions += ledger->preemptions;
        cached_tokens += ledger->cached_tokens;
        swaps += ledger->swaps;
        snapshot_tokens += job.capacity.states ? ledger->cached_tokens : 0;
        mock_job_free(&job);
    }
    /* The jobs must be tight enough to reach these paths. */
    assert_true(preemptions > SEEDS);
    assert_true(cached_tokens > SEEDS);
    assert_true(swaps > SEEDS / 4);
    assert_true(snapshot_tokens > SEEDS);
}

TEST(a_job_can_be_cancelled_at_any_point) {
    for (uint64_t seed = 0; seed < SEEDS / 4; seed++) {
        mock_job job;
        start_random_job(&job, seed, (int)seed % 50);
        int64_t generated = job.generated_tokens;
        for (size_t id = 0; id < job.requests.count; id++) {
            mock_job_cancel(&job, (int64_t)id, LKS_ALL_CHOICES);
        }
        mock_job_run(&job);
        assert_int_equal(job.generated_tokens, generated);
        mock_job_free(&job);
    }
}

/* The sanitizers watch this one. */
TEST(a_job_can_be_dropped_at_any_point) {
    int dropped = 0;
    for (uint64_t seed = 0; seed < SEEDS / 4; seed++) {
        mock_job job;
        start_random_job(&job, seed, (int)seed % 50);
        dropped += job.unfinished;
        mock_job_free(&job);
    }
    assert_true(dropped > 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_answer_is_the_models_own),
        cmocka_unit_test(a_job_can_be_cancelled_at_any_point),
        cmocka_unit_test(a_job_can_be_dropped_at_any_point),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
