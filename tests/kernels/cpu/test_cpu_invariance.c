/* On the CPU, a token's bits depend neither on how its step was batched nor on the threads. */
#include "tests/testing.h"

#include "base/memory.h"
#include "kernels/device.h"

enum {
    TOKENS = 300,
    HEADS = 6,
    KV_HEADS = 2,
    HEAD_DIM = 22,
    HIDDEN = HEADS * HEAD_DIM,
    QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM,
    PAGES = TOKENS / LKS_PAGE_TOKENS + 1,
    MLP = 64,
};

/* One sequence's way through most of a layer. */
typedef struct {
    lks_bf16 hidden[TOKENS][HIDDEN], residual[TOKENS][HIDDEN];
    lks_bf16 qkv[TOKENS][QKV], attended[TOKENS][HIDDEN];
    lks_bf16 scratch[TOKENS][2 * MLP], gated[TOKENS][MLP];
    lks_bf16 pages[PAGES][2 * KV_HEADS * LKS_PAGE_TOKENS * HEAD_DIM];
    lks_bf16 norm[HIDDEN], weights[QKV + LKS_MATRIX_ROW_ALIGNMENT][HIDDEN];
    int32_t page_table[PAGES], positions[TOKENS], slots[TOKENS];
    float frequencies[HEAD_DIM / 2];
} layer;

static void fill(lks_device *device, void *target, int count, float spread) {
    lks_fill_dummy_args args = {
        .target = target, .rows = 1, .columns = count, .dummy = {.key = count, .spread = spread}};
    device->ops->fill_dummy(device, &args);
}

static void attend(lks_device *device, layer *work, lks_chunk chunk, int window) {
    lks_rotate_args rotate = {.qkv = work->qkv[chunk.position],
                              .positions = work->positions + chunk.position,
                              .slots = work->slots,
                              .frequencies = work->frequencies,
                              .magnitude = 1,
                              .cache = {work->pages[0], work->page_table, PAGES},
                              .shape = {HEADS, KV_HEADS, HEAD_DIM, device->attention_parallelism},
                              .tokens = chunk.tokens};
    device->ops->rotate(device, &rotate);

    lks_attention_item items[TOKENS];
    lks_attention_args args = {.qkv = rotate.qkv,
                               .output = work->attended[chunk.position],
                               .cache = rotate.cache,
                               .shape = rotate.shape,
                               .scale = 0.2f,
                               .window = window,
                               .items = items};
    args.count = lks_plan_decode(&args.shape, &chunk, 1, items);
    device->ops->decode_attention(device, &args);
    args.count = lks_plan_prefill(&args.shape, &chunk, 1, items);
    device->ops->prefill_attention(device, &args);
}

static void run_chunk(lks_device *device, layer *work, lks_chunk chunk, int window) {
    int first = chunk.position;
    device->ops->add_norm(device, &(lks_add_norm_args){.input = work->hidden[first],
                                                       .residual = work->residual[first],
                                                       .weight = work->norm,
                                                       .output = work->hidden[first],
                                                       .tokens = chunk.tokens,
                                                       .hidden = HIDDEN});
    device->ops->linear(device, &(lks_linear_args){.input = work->hidden[first],
                                                   .weight = {work->weights, LKS_BF16, QKV, HIDDEN},
                                                   .output = work->qkv[first],
                                                   .tokens = chunk.tokens});
    attend(device, work, chunk, window);
    device->ops->linear(device,
                        &(lks_linear_args){.input = work->attended[first],
                                           .weight = {work->weights, LKS_BF16, 2 * MLP, HIDDEN},
                                           .gate = LKS_GATE_SILU,
                                           .scratch = work->scratch[first],
                                           .output = work->gated[first],
                                           .tokens = chunk.tokens});
}

static layer *run_layer(int threads, int chunk_tokens, int window) {
    lks_device *device = lks_cpu_open(threads);
    layer *work = LKS_NEW(layer, 1);
    fill(device, work->hidden, TOKENS * HIDDEN, 2);
    fill(device, work->norm, HIDDEN, 2);
    fill(device, work->weights, QKV * HIDDEN, 0.2f);
    device->ops->pack(device, &(lks_matrix){work->weights, LKS_BF16, QKV, HIDDEN, 0});
    for (int i = 0; i < TOKENS; i++) {
        work->positions[i] = i;
        work->page_table[i % PAGES] = i % PAGES;
        work->frequencies[i % (HEAD_DIM / 2)] = 1.0f / (1 + i);
    }
    for (int first = 0; first < TOKENS; first += chunk_tokens) {
        lks_chunk chunk = {.position = first, .tokens = lks_min(chunk_tokens, TOKENS - first)};
        run_chunk(device, work, chunk, window);
    }
    device->runtime->close(device);
    return work;
}

TEST(any_chunks_and_threads_give_the_same_bits) {
    for (int window = 0; window <= 70; window += 70) {
        layer *whole = run_layer(1, TOKENS, window);
        assert_true(fabsf(lks_from_bf16(whole->gated[TOKENS - 1][MLP - 1])) > 0);
        for (int chunk_tokens = 1; chunk_tokens < 2 * TOKENS; chunk_tokens = 2 * chunk_tokens + 1) {
            layer *chunked = run_layer(1 + chunk_tokens % 5, chunk_tokens, window);
            assert_memory_equal(chunked, whole, sizeof *whole);
            free(chunked);
        }
        free(whole);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_chunks_and_threads_give_the_same_bits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
