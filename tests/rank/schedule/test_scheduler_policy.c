/* What the scheduler computes and what it spares, beyond giving the right answers. */
#include <time.h>

#include "base/memory.h"
#include "tests/rank/schedule/mock_job.h"

enum {
    LONGEST_PROMPT = 1000,
    STOP_TOKEN = 0,
};

static const int32_t stop_tokens[] = {STOP_TOKEN};

static mock_job roomy_job(int replicas) {
    return (mock_job){
        .capacity = {.max_model_len = 2048,
                     .slots = 16,
                     .step_tokens = 512,
                     .step_rows = 16,
                     .pages = 1024,
                     .group_count = 1},
        .replicas = replicas,
        .depth = LKS_STEPS_IN_FLIGHT,
        .prefix_caching = true,
    };
}

static void write_text(int32_t *tokens, int count, uint64_t text) {
    for (int i = 0; i < count; i++) {
        tokens[i] = (int32_t)(lks_random(lks_random_mix(text), (uint64_t)i) % MOCK_VOCABULARY);
    }
}

static lks_generation plain(const int32_t *prompt, int prompt_tokens, int max_tokens) {
    return (lks_generation){
        .prompt = prompt,
        .prompt_tokens = prompt_tokens,
        .choices = 1,
        .max_tokens = max_tokens,
        .sampling = {.temperature = 1, .repetition_penalty = 1},
        .logprobs = -1,
        .prompt_logprobs = -1,
    };
}

/* A prompt of `shared` tokens of a text, and then `own` tokens that no other request has. */
static mock_request *ask(mock_job *job, uint64_t text, int shared, int own, int max_tokens) {
    int32_t prompt[LONGEST_PROMPT];
    write_text(prompt, shared, text);
    write_text(prompt + shared, own, 1000 + job->requests.count);
    return mock_job_submit(job, plain(prompt, shared + own, max_tokens));
}

TEST(a_prefix_that_arrives_together_is_computed_once) {
    mock_job job = roomy_job(1);
    mock_job_start(&job);
    for (int i = 0; i < 10; i++) {
        ask(&job, 1, 160, 10, 1);
    }
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].launched, 1);
    assert_int_equal(job.lanes[0].tokens, 160 + 10 * 10);
    assert_int_equal(job.requests.items[0]->cached_tokens, 0);
    assert_int_equal(job.requests.items[9]->cached_tokens, 160);
    mock_job_free(&job);
}

static mock_job recurrent_job(int states) {
    mock_job job = roomy_job(1);
    job.capacity.states = states;
    mock_job_start(&job);
    return job;
}

TEST(snapshots_are_left_where_waiting_prompts_branch) {
    mock_job job = recurrent_job(24);
    for (int i = 0; i < 10; i++) {
        ask(&job, 1, i < 5 ? 160 : 96, 10, 1);
    }
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].launched, 1);
    assert_int_equal(job.requests.items[4]->cached_tokens, 160);
    assert_int_equal(job.requests.items[9]->cached_tokens, 96);
    mock_job_free(&job);
}

TEST(later_prompts_hit_a_repeat_at_once_and_a_branch_once_it_is_known) {
    mock_job job = recurrent_job(8);
    const int shared[] = {900, 900, 400, 400};
    const int cached[] = {0, 896, 0, 400};
    for (int i = 0; i < 4; i++) {
        const mock_request *request = ask(&job, 1, shared[i], i < 2 ? 0 : 50, 1);
        mock_job_run(&job);
        assert_int_equal(request->cached_tokens, cached[i]);
    }
    mock_job_free(&job);
}

TEST(an_awaited_snapshot_outlasts_a_shortage_of_states) {
    mock_job job = recurrent_job(3);
    for (int i = 0; i < 16; i++) {
        ask(&job, 1, 320, 40, 5);
    }
    mock_job_run(&job);
    assert_int_equal(lks_router_ledger(job.router)->cached_tokens, 15 * 320);
    mock_job_free(&job);
}

TEST(a_swapped_sequence_computes_nothing_twice) {
    mock_job job = roomy_job(1);
    job.capacity.max_model_len = 400;
    job.capacity.pages = 1 + 32;
    job.capacity.states = 4;
    job.capacity.swap =
        (lks_swap_space){.bytes = 100 * MOCK_PAGE_BYTES,
                         .page_bytes = {MOCK_PAGE_BYTES, [LKS_STATE_POOL] = MOCK_PAGE_BYTES}};
    mock_job_start(&job);
    for (int i = 0; i < 3; i++) {
        ask(&job, 0, 0, 100, 300);
    }
    mock_job_run(&job);
    assert_true(lks_router_ledger(job.router)->swaps > 0);
    assert_int_equal(job.lanes[0].tokens, 3 * 399);
    mock_job_free(&job);
}

TEST(generated_tokens_are_cached_too) {
    mock_job job = roomy_job(1);
    mock_job_start(&job);
    int32_t conversation[60];
    write_text(conversation, 60, 1);
    for (int i = 20; i < 49; i++) {
        conversation[i] = 7;
    }
    lks_generation first = plain(conversation, 20, 29);
    first.biases = &(lks_logit_edit){.token = 7, .bias = 100};
    first.bias_count = 1;
    mock_job_submit(&job, first);
    mock_job_run(&job);
    const mock_request *second = mock_job_submit(&job, plain(conversation, 60, 1));
    mock_job_run(&job);
    assert_int_equal(second->cached_tokens, 48);
    mock_job_free(&job);
}

TEST(the_longest_unused_prefix_is_evicted_from_its_end) {
    mock_job job = roomy_job(1);
    job.capacity.max_model_len = 128;
    job.capacity.pages = 1 + 9;
    mock_job_start(&job);
    const struct {
        int text, tokens, cached;
    } turns[] = {{1, 64, 0}, {2, 64, 0}, {1, 64, 64}, {3, 32, 0}, {1, 64, 64}, {2, 64, 32}};
    for (size_t i = 0; i < LKS_LENGTH(turns); i++) {
        const mock_request *request = ask(&job, turns[i].text, turns[i].tokens, 1, 1);
        mock_job_run(&job);
        assert_int_equal(request->cached_tokens, turns[i].cached);
    }
    mock_job_free(&job);
}

TEST(choices_share_one_pass_over_the_prompt) {
    mock_job job = roomy_job(1);
    job.prefix_caching = false;
    mock_job_start(&job);
    int32_t prompt[700];
    write_text(prompt, 700, 1);
    for (int i = 0; i < 12; i++) {
        lks_generation generation = plain(prompt, 700, 3 + i);
        generation.choices = 5;
        mock_job_submit(&job, generation);
    }
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].tokens, 12 * 700 + job.generated_tokens - 12 * 5);
    mock_job_free(&job);
}

TEST(a_slot_is_reused_without_an_idle_step) {
    mock_job job = roomy_job(1);
    mock_job_start(&job);
    for (int i = 0; i < 3 * 16; i++) {
        ask(&job, 1, 0, 8, 10);
    }
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].launched, 3 * 10);
    mock_job_free(&job);
}

static mock_job saturated_job(void) {
    mock_job job = roomy_job(1);
    job.capacity.slots = job.capacity.step_rows = 256;
    job.capacity.pages = 400;
    return job;
}

TEST(a_saturated_job_seldom_preempts) {
    mock_job job = saturated_job();
    mock_job_start(&job);
    for (int i = 0; i < 2000; i++) {
        ask(&job, 1, 0, 60, 60);
    }
    mock_job_run(&job);
    int64_t needed = 2000 * (60 + 59);
    assert_true(job.lanes[0].tokens < needed * 1.03);
    /* Equal requests move in waves, each of which fills the cache at its end with 8 pages apiece.
     */
    assert_true(job.generated_tokens / job.lanes[0].launched >= 399 / 8);
    mock_job_free(&job);
}

TEST(a_huge_limit_on_short_answers_does_not_thin_the_batch) {
    mock_job job = saturated_job();
    mock_job_start(&job);
    for (int i = 0; i < 3000; i++) {
        int32_t prompt[40];
        write_text(prompt, 40, i);
        lks_generation generation = plain(prompt, 40, 2000);
        generation.stop_tokens = stop_tokens;
        generation.stop_token_count = 1;
        mock_job_submit(&job, generation);
    }
    mock_job_run(&job);
    /* Answers average MOCK_VOCABULARY tokens, so the cache holds about 90 sequences. */
    assert_true(job.generated_tokens / job.lanes[0].launched > 50);
    assert_true(lks_router_ledger(job.router)->preemptions < 3000 / 20);
    mock_job_free(&job);
}

/* Full attention in one group, and a window of 33, which spans three pages, in another. */
static mock_job windowed_job(int window_pages) {
    mock_job job = roomy_job(1);
    job.capacity.group_count = 2;
    job.capacity.groups[1] = (lks_cache_group){.window = 33, .most_pages = 1 + window_pages};
    return job;
}

TEST(a_long_prompt_passes_through_a_small_window_pool) {
    mock_job job = windowed_job(12);
    mock_job_start(&job);
    ask(&job, 1, 992, 0, 200);
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].tokens, 992 + 199);
    /* The first chunk has all 12 pages, and each later one the 10 that its window leaves. */
    assert_int_equal(job.lanes[0].launched, 1 + 5 + 199);
    mock_job_free(&job);
}

TEST(a_hit_needs_the_window_before_its_end_and_no_more) {
    mock_job job = windowed_job(12);
    mock_job_start(&job);
    /* After the first, the small pool has only the last 12 pages of the text. */
    const struct {
        int tokens, cached;
    } turns[] = {{800, 0}, {800, 800}, {768, 768}, {160, 0}, {160, 160}};
    for (size_t i = 0; i < LKS_LENGTH(turns); i++) {
        const mock_request *request = ask(&job, 1, turns[i].tokens, 1, 1);
        mock_job_run(&job);
        assert_int_equal(request->cached_tokens, turns[i].cached);
    }
    mock_job_free(&job);
}

TEST(a_window_for_each_slot_and_a_step_keep_the_batch_full) {
    mock_job job = windowed_job(16 * 3 + 512 / LKS_PAGE_TOKENS);
    mock_job_start(&job);
    for (int i = 0; i < 16 * 4; i++) {
        ask(&job, 1, 0, 200, 400);
    }
    mock_job_run(&job);
    assert_int_equal(lks_router_ledger(job.router)->preemptions, 0);
    assert_true(job.generated_tokens / job.lanes[0].launched >= 15);
    mock_job_free(&job);
}

TEST(a_job_that_saturates_its_window_pool_seldom_preempts) {
    mock_job job = windowed_job(150);
    job.capacity.slots = job.capacity.step_rows = 256;
    mock_job_start(&job);
    for (int i = 0; i < 2000; i++) {
        ask(&job, 1, 0, 10, 100);
    }
    mock_job_run(&job);
    assert_true(job.lanes[0].tokens < 2000 * (10 + 99) * 1.03);
    assert_true(job.generated_tokens / job.lanes[0].launched >= 45);
    mock_job_free(&job);
}

static void assert_balanced(const mock_job *job) {
    for (int i = 1; i < job->replicas; i++) {
        assert_in_range(job->lanes[i].tokens, job->lanes[0].tokens * 8 / 10,
                        job->lanes[0].tokens * 12 / 10);
    }
}

TEST(replicas_share_even_a_small_job) {
    mock_job job = roomy_job(3);
    mock_job_start(&job);
    for (int i = 0; i < 6; i++) {
        ask(&job, 1, 0, 20, 20);
    }
    mock_job_run(&job);
    assert_balanced(&job);
    mock_job_free(&job);
}

TEST(requests_on_one_document_stay_on_one_replica) {
    mock_job job = roomy_job(3);
    mock_job_start(&job);
    for (int i = 0; i < 30 * 6; i++) {
        ask(&job, 1 + i / 6, 320, 10, 20);
    }
    mock_job_run(&job);
    assert_int_equal(lks_router_ledger(job.router)->cached_tokens, 30 * 5 * 320);
    assert_balanced(&job);
    mock_job_free(&job);
}

TEST(a_prefix_common_to_all_does_not_leave_replicas_idle) {
    mock_job job = roomy_job(3);
    mock_job_start(&job);
    for (int i = 0; i < 600; i++) {
        ask(&job, 1, 320, 10, 20);
    }
    mock_job_run(&job);
    assert_int_equal(lks_router_ledger(job.router)->cached_tokens, (600 - 3) * 320);
    assert_balanced(&job);
    mock_job_free(&job);
}

TEST(a_fast_replica_takes_more_of_the_queue) {
    mock_job job = roomy_job(2);
    mock_job_start(&job);
    for (int i = 0; i < 600; i++) {
        ask(&job, 1, 0, 20, 20);
    }
    for (int turn = 0; job.unfinished > 0; turn++) {
        mock_job_step(&job, turn % 4 == 0);
    }
    assert_true(job.lanes[0].tokens > job.lanes[1].tokens * 5 / 2);
    mock_job_free(&job);
}

/* One replica has much work left but little in the round, so load alone would give it too few. */
TEST(replicas_in_step_get_even_steps) {
    mock_job job = roomy_job(2);
    job.in_step = true;
    job.depth = 1;
    mock_job_start(&job);
    int32_t prompt[200];
    write_text(prompt, 200, 0);
    mock_job_submit(&job, plain(prompt, 200, 100));
    mock_job_step(&job, 0);
    mock_job_step(&job, 1);
    assert_int_equal(job.lanes[0].tokens, 200);
    for (int text = 1; text <= 4; text++) {
        write_text(prompt, 100, text);
        mock_job_submit(&job, plain(prompt, 100, 2));
    }
    mock_job_step(&job, 0);
    assert_int_equal(job.lanes[0].tokens - 200, 201);
    assert_int_equal(job.lanes[1].tokens, 200);
    mock_job_run(&job);
    assert_int_equal(job.lanes[0].launched, job.lanes[1].launched);
    mock_job_free(&job);
}

TEST(the_host_plans_a_million_tokens_a_second) {
    lks_capacity capacity = {.max_model_len = 8192,
                             .slots = 4096,
                             .step_tokens = 8192,
                             .step_rows = 4096,
                             .pages = 40000,
                             .group_count = 1};
    lks_router *router = lks_router_create(&capacity, 1, true);
    lks_ledger *ledger = lks_router_ledger(router);
    lks_sample *samples = LKS_NEW(lks_sample, capacity.step_rows);
    for (int i = 0; i < capacity.step_rows; i++) {
        samples[i].token = STOP_TOKEN + 1;
    }
    lks_step step = {0};
    lks_buffer message = {0};
    clock_t start = clock();
    for (int64_t id = 0; ledger->generated_tokens < 2000000;) {
        while (lks_router_has_room(router)) {
            int32_t prompt[128];
            write_text(prompt, 128, (uint64_t)id);
            lks_generation generation = plain(prompt, 128, 128);
            generation.id = id++;
            generation.stop_tokens = stop_tokens;
            generation.stop_token_count = 1;
            lks_router_submit(router, &generation);
        }
        lks_router_plan(router, 0, &step);
        lks_plan_pack(&step.plan, &message);
        lks_scheduler_advance(lks_router_scheduler(router, 0), &step, samples);
        ledger->outbox.events.count = 0;
    }
    double rate = (double)ledger->generated_tokens * CLOCKS_PER_SEC / (double)(clock() - start);
    print_message("%.0f output tokens a second of CPU time\n", rate);
    lks_step_free(&step);
    lks_router_destroy(router);
    lks_buffer_free(&message);
    free(samples);
#ifdef __SANITIZE_ADDRESS__
    skip();
#endif
    assert_true(rate > 1e6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prefix_that_arrives_together_is_computed_once),
        cmocka_unit_test(snapshots_are_left_where_waiting_prompts_branch),
        cmocka_unit_test(later_prompts_hit_a_repeat_at_once_and_a_branch_once_it_is_known),
        cmocka_unit_test(an_awaited_snapshot_outlasts_a_shortage_of_states),
        cmocka_unit_test(a_swapped_sequence_computes_nothing_twice),
        cmocka_unit_test(generated_tokens_are_cached_too),
        cmocka_unit_test(the_longest_unused_prefix_is_evicted_from_its_end),
        cmocka_unit_test(choices_share_one_pass_over_the_prompt),
        cmocka_unit_test(a_slot_is_reused_without_an_idle_step),
        cmocka_unit_test(a_saturated_job_seldom_preempts),
        cmocka_unit_test(a_huge_limit_on_short_answers_does_not_thin_the_batch),
        cmocka_unit_test(a_long_prompt_passes_through_a_small_window_pool),
        cmocka_unit_test(a_hit_needs_the_window_before_its_end_and_no_more),
        cmocka_unit_test(a_window_for_each_slot_and_a_step_keep_the_batch_full),
        cmocka_unit_test(a_job_that_saturates_its_window_pool_seldom_preempts),
        cmocka_unit_test(replicas_share_even_a_small_job),
        cmocka_unit_test(requests_on_one_document_stay_on_one_replica),
        cmocka_unit_test(a_prefix_common_to_all_does_not_leave_replicas_idle),
        cmocka_unit_test(replicas_in_step_get_even_steps),
        cmocka_unit_test(a_fast_replica_takes_more_of_the_queue),
        cmocka_unit_test(the_host_plans_a_million_tokens_a_second),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
