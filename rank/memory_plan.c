#include "rank/memory_plan.h"

#include "base/log.h"
#include "rank/vision/image_staging.h"

enum {
    SCORING_ROWS = 256, /* so that few slots do not make scoring a prompt slow */
    /* A small model's cache stops at what full slots could use twice over, within these. */
    FEWEST_USEFUL_PAGES = 1 << 16,
    MOST_PAGES = 1 << 22,
    /* Snapshots get this part of the cache, but are at most so many more than the slots. They also
     * use the states of empty slots. */
    SNAPSHOT_DIVISOR = 8,
    SPARE_SNAPSHOTS = 32,
    FEWEST_STATES = 2, /* a sequence's, and the snapshot that it starts from */
};

/* The host's memory has other users, so its cache stays this small unless one sequence needs more.
 */
static const int64_t CPU_CACHE_BYTES = 4LL << 30;

/* Enough tokens that the matrix products run at their full rate. */
static lks_capacity default_limits(lks_device_kind device) {
    return device == LKS_DEVICE_CUDA ? (lks_capacity){.slots = 1024, .step_tokens = 8192}
                                     : (lks_capacity){.slots = 256, .step_tokens = 1024};
}

static bool cuda_runs(const lks_architecture *architecture,
                      const lks_attention_description *attention, lks_error *error) {
    const char *way_out = "--device cpu runs it";
    if (architecture->hidden % 8 != 0 || architecture->hidden > LKS_CUDA_MAX_HIDDEN) {
        return LKS_FAIL(error, "the hidden size is %d, but CUDA needs a multiple of 8 up to %s; %s",
                        architecture->hidden, lks_count(LKS_CUDA_MAX_HIDDEN).text, way_out);
    }
    if (attention->head_dim % 8 != 0 || attention->head_dim > LKS_CUDA_MAX_HEAD_DIM) {
        return LKS_FAIL(error, "the head size is %d, but CUDA needs a multiple of 8 up to %d; %s",
                        attention->head_dim, LKS_CUDA_MAX_HEAD_DIM, way_out);
    }
    return attention->heads <= LKS_PREFILL_TILE_ROWS * attention->kv_heads ||
           LKS_FAIL(error, "%d query heads share a KV head, but CUDA allows %d; %s",
                    attention->heads / attention->kv_heads, LKS_PREFILL_TILE_ROWS, way_out);
}

static bool cuda_turns(int pairs, int head_dim, lks_dtype cache_dtype, lks_error *error) {
    int multiple = cache_dtype == LKS_NVFP4 ? 32 : 8;
    return 2 * pairs == head_dim || 2 * pairs % multiple == 0 ||
           LKS_FAIL(error,
                    "rotary positions turn %d elements of a head, but with this cache CUDA needs a "
                    "multiple of %d; --device cpu runs it",
                    2 * pairs, multiple);
}

bool lks_cuda_runs_delta(lks_delta_shape shape, lks_error *error) {
    bool sizes_suit = (shape.key_dim | shape.value_dim) % 8 == 0 &&
                      lks_max(shape.key_dim, shape.value_dim) <= LKS_CUDA_MAX_DELTA_DIM;
    return (sizes_suit && shape.taps <= LKS_CUDA_MAX_DELTA_TAPS) ||
           LKS_FAIL(error,
                    "the linear attention has heads of %d and %d and a convolution of %d, but CUDA "
                    "needs multiples of 8 up to %d, and at most %d; --device cpu runs it",
                    shape.key_dim, shape.value_dim, shape.taps, LKS_CUDA_MAX_DELTA_DIM,
                    LKS_CUDA_MAX_DELTA_TAPS);
}

static bool cuda_runs_tower(const lks_tower *tower, lks_error *error) {
    int head_dim = lks_tower_head_dim(tower);
    return (head_dim % 8 == 0 && head_dim <= LKS_CUDA_MAX_IMAGE_HEAD_DIM &&
            tower->frames * tower->patch_side * tower->patch_side % 8 == 0) ||
           LKS_FAIL(error,
                    "the vision tower has a head size of %d and patches of %d pixels a side, but "
                    "CUDA needs multiples of 8 up to %d and of 4; --device cpu runs it",
                    head_dim, tower->patch_side, LKS_CUDA_MAX_IMAGE_HEAD_DIM);
}

/* An image is encoded whole, and a step's worth of them at once. */
static int encoder_tokens(const lks_tower *tower, const lks_capacity *capacity) {
    if (tower->blocks == 0) {
        return 0;
    }
    return (int)lks_max(capacity->step_tokens,
                        lks_min(lks_tower_most_tokens(tower), capacity->max_model_len));
}

lks_dtype lks_choose_cache_dtype(const lks_settings *settings,
                                 const lks_architecture *architecture) {
    const lks_dtype dtypes[] = {
        [LKS_CACHE_AUTO] = architecture->cache_dtype,
        [LKS_CACHE_BF16] = LKS_BF16,
        [LKS_CACHE_FP8] = LKS_FP8,
        [LKS_CACHE_FP8_E4M3] = LKS_FP8,
        [LKS_CACHE_NVFP4] = LKS_NVFP4,
    };
    return dtypes[settings->kv_cache_dtype];
}

bool lks_choose_limits(const lks_settings *settings, const lks_architecture *architecture,
                       lks_device_kind device, lks_capacity *capacity, lks_error *error) {
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        lks_attention_description attention = lks_architecture_attention(architecture, kind);
        lks_dtype cache_dtype = lks_choose_cache_dtype(settings, architecture);
        int pairs = architecture->rotary[kind].pairs;
        if (device == LKS_DEVICE_CUDA &&
            !(cuda_runs(architecture, &attention, error) &&
              cuda_turns(pairs, attention.head_dim, cache_dtype, error))) {
            return false;
        }
        if (cache_dtype == LKS_NVFP4 && attention.head_dim % 32 != 0) {
            return LKS_FAIL(error,
                            "the head size is %d, but an NVFP4 cache needs a multiple of 32; use "
                            "--kv-cache-dtype fp8",
                            attention.head_dim);
        }
    }
    if (device == LKS_DEVICE_CUDA &&
        !lks_cuda_runs_delta(lks_architecture_delta(architecture), error)) {
        return false;
    }
    const lks_tower *tower = &architecture->tower;
    if (device == LKS_DEVICE_CUDA && tower->blocks && !cuda_runs_tower(tower, error)) {
        return false;
    }
    if (settings->max_model_len > architecture->max_positions) {
        return LKS_FAIL(error, "--max-model-len is %s but the model has only %s positions",
                        lks_count(settings->max_model_len).text,
                        lks_count(architecture->max_positions).text);
    }
    lks_capacity defaults = default_limits(device);
    int slots = settings->max_num_seqs ? settings->max_num_seqs : defaults.slots;
    int tokens = settings->max_num_batched_tokens ? settings->max_num_batched_tokens
                                                  : (int)lks_max(defaults.step_tokens, slots);
    *capacity = (lks_capacity){
        .max_model_len =
            settings->max_model_len ? settings->max_model_len : architecture->max_positions,
        .slots = (int)lks_min(slots, tokens),
        .step_tokens = tokens,
        .step_rows = (int)lks_min(lks_max(slots, SCORING_ROWS), tokens),
    };
    capacity->encoder_tokens = encoder_tokens(tower, capacity);
    lks_cache_choose_groups(architecture, capacity);
    /* Patches index the page tables and the histories with 32 bits. */
    int64_t widest = lks_max(2 * (int64_t)architecture->vocabulary,
                             (int64_t)capacity->group_count * lks_cache_table_width(capacity));
    return (capacity->slots + 1) * widest <= UINT32_MAX ||
           LKS_FAIL(error, "--max-num-seqs is %s but this model allows %s",
                    lks_count(capacity->slots).text, lks_count(UINT32_MAX / widest - 1).text);
}

/* Where a context is split depends on the batch, so under --deterministic none is. */
static lks_attention_shape attention_shape(const lks_rank_shape *shape, int kind) {
    const lks_head_share *share = &shape->shard.attention[kind];
    return (lks_attention_shape){
        .heads = share->heads.count,
        .kv_heads = share->kv_heads.count,
        .head_dim = lks_architecture_attention(shape->architecture, kind).head_dim,
        .parallelism = shape->shard.in_tree ? 0 : shape->attention_parallelism};
}

static lks_cache describe_cache(const lks_rank_shape *shape) {
    return lks_cache_describe(shape->architecture, shape->cache_dtype, &shape->shard);
}

lks_state lks_place_state(const lks_rank_shape *shape, const lks_capacity *capacity,
                          lks_arena *memory) {
    size_t slots = capacity->slots + 1;
    lks_state state = {
        .cache = describe_cache(shape),
        .padding_slot = capacity->slots,
        .adapters = (int)shape->architecture->adapters.count,
    };
    lks_cache_place_tables(&state.cache, capacity, memory);
    state.last_tokens = LKS_TAKE(memory, int32_t, slots);
    state.histories = LKS_TAKE(memory, uint16_t, slots * lks_logits_stride(&shape->shard));
    size_t rows = capacity->step_rows;
    state.masks =
        LKS_TAKE(memory, uint32_t, rows * lks_mask_words(shape->architecture->vocabulary));
    state.row_masks = LKS_TAKE(memory, int32_t, rows);
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        state.attention[kind] = attention_shape(shape, kind);
        state.attention_scratch[kind] =
            lks_arena_take(memory, lks_attention_scratch_bytes(&state.attention[kind]));
    }
    size_t counts = shape->shard.experts.held.count + 1;
    state.expert_counters = LKS_TAKE(memory, uint32_t, counts);
    state.tally_bytes =
        sizeof(uint64_t) * counts *
        lks_count_expert_layers(shape->architecture, shape->architecture->layer_count);
    state.expert_tally = lks_arena_take(memory, state.tally_bytes);
    state.feature_rows = lks_feature_rows(capacity);
    size_t feature_width =
        (size_t)(1 + shape->architecture->tower.tap_count) * shape->architecture->hidden;
    state.features = LKS_TAKE(memory, lks_bf16, state.feature_rows * feature_width);
    return state;
}

lks_all2all_size lks_largest_all2all(const lks_rank_shape *shape, const lks_capacity *capacity) {
    lks_expert_spread spread = shape->shard.experts.spread;
    return (lks_all2all_size){
        .ranks = spread.groups * spread.split,
        .hidden = shape->architecture->hidden,
        .top_k = lks_architecture_experts(shape->architecture).top_k,
        .capacity = (int)lks_divide_up(capacity->step_tokens, shape->shard.ranks),
    };
}

lks_footprint lks_measure_footprint(const lks_rank_shape *shape, const lks_capacity *capacity) {
    lks_arena weights = {0};
    lks_arena kept = {0};
    lks_weights model =
        lks_weights_place(shape->architecture, shape->shard, shape->multiplies_fp8, &weights);
    lks_state state = lks_place_state(shape, capacity, &kept);

    lks_pass pass = {.model = &model, .state = &state};
    lks_image_batch images = {.all_tokens = capacity->encoder_tokens,
                              .padded = capacity->encoder_tokens};
    lks_encode_images(&pass, &images);
    lks_batch largest = {.tokens = capacity->step_tokens,
                         .most_tokens = capacity->step_tokens,
                         .rows = capacity->step_rows,
                         .slots = LKS_TAKE(&(lks_arena){0}, int32_t, 0),
                         .sample_rows = LKS_TAKE(&(lks_arena){0}, lks_sample_row, 0)};
    lks_sample_logits(&pass, &largest, lks_forward(&pass, &largest));
    lks_weights_release(&model);
    size_t tree = shape->shard.in_tree
                      ? lks_tree_scratch_bytes(shape->shard.ranks, shape->architecture->hidden,
                                               capacity->step_tokens)
                      : 0;
    return (lks_footprint){
        .weights = weights.peak,
        .state = kept.peak,
        .staging = lks_staging_bytes(capacity, &state) +
                   lks_image_staging_bytes(&shape->architecture->tower, capacity),
        .activations = pass.workspace.peak,
        .shared = pass.shared.peak + tree,
        .all2all = shape->shard.experts.dispatches
                       ? lks_all2all_bytes(lks_largest_all2all(shape, capacity))
                       : 0,
    };
}

lks_memory_plan lks_plan_memory(const lks_rank_shape *shape, const lks_footprint *footprint) {
    return (lks_memory_plan){
        .weights = footprint->weights,
        .workspace = footprint->state + footprint->staging + footprint->activations,
        .collectives = lks_group_bytes(shape->device, shape->shard.ranks,
                                       shape->architecture->hidden, footprint->shared) +
                       footprint->all2all,
    };
}

size_t lks_memory_budget(const lks_settings *settings, size_t total, int64_t others, int sharers) {
    double allowed = fmin(settings->gpu_memory_utilization * (double)total,
                          0.99 * (double)((int64_t)total - others));
    return (size_t)(allowed / sharers);
}

size_t lks_planned_cache_bytes(const lks_rank_shape *shape, const lks_capacity *capacity) {
    lks_cache cache = describe_cache(shape);
    return lks_cache_bytes(&cache, capacity);
}

/* The largest `pages` at which all the pools together take no more than `bytes`. */
static int64_t pages_within(const lks_rank_shape *shape, lks_capacity capacity, int64_t bytes) {
    lks_cache cache = describe_cache(shape);
    int64_t low = 0;
    int64_t high = INT32_MAX;
    while (low < high) {
        capacity.pages = (int)((low + high + 1) / 2);
        if ((int64_t)lks_cache_bytes(&cache, &capacity) <= bytes) {
            low = capacity.pages;
        } else {
            high = capacity.pages - 1;
        }
    }
    return low;
}

static int64_t useful_pages(const lks_rank_shape *shape, const lks_capacity *capacity) {
    int64_t sequence = 1 + lks_divide_up(capacity->max_model_len, LKS_PAGE_TOKENS);
    int64_t pages = lks_max(FEWEST_USEFUL_PAGES, 2 * sequence * capacity->slots);
    if (shape->device == LKS_DEVICE_CPU) {
        pages = lks_min(pages, lks_max(sequence, pages_within(shape, *capacity, CPU_CACHE_BYTES)));
    }
    return lks_min(pages, MOST_PAGES);
}

/* A state for each slot, and more for snapshots, as far as `room` allows beside the pages. */
static int choose_states(const lks_rank_shape *shape, const lks_settings *settings,
                         lks_capacity capacity, int64_t room) {
    lks_cache cache = describe_cache(shape);
    if (cache.groups[LKS_STATE_POOL].layers == 0) {
        return 0;
    }
    int64_t tokens = lks_max(settings->kv_cache_tokens, settings->max_model_len);
    capacity.states = 0;
    capacity.pages = 1 + lks_pages_for((int)tokens);
    int64_t spare = room - (int64_t)lks_cache_bytes(&cache, &capacity);
    room = shape->device == LKS_DEVICE_CPU ? lks_min(room, CPU_CACHE_BYTES) : room;
    int64_t bytes = lks_max(1, (int64_t)lks_cache_page_bytes(&cache, LKS_STATE_POOL));
    int64_t snapshots = lks_min(room / SNAPSHOT_DIVISOR / bytes, capacity.slots + SPARE_SNAPSHOTS);
    int64_t wanted = capacity.slots + (settings->prefix_caching ? lks_max(1, snapshots) : 0);
    int64_t allowed = settings->max_num_seqs ? room / 8 * 7 : room / 2;
    return (int)lks_max(FEWEST_STATES, lks_min(wanted, lks_min(allowed, spare) / bytes));
}

bool lks_choose_pages(const lks_rank_shape *shape, const lks_settings *settings,
                      const lks_memory_plan *plan, size_t budget, lks_capacity *capacity,
                      lks_error *error) {
    int64_t fixed = (int64_t)(lks_memory_plan_total(plan) - plan->cache);
    capacity->states = choose_states(shape, settings, *capacity, (int64_t)budget - fixed);
    int64_t fitting = pages_within(shape, *capacity, (int64_t)budget - fixed);
    if (fitting < 2) {
        return LKS_FAIL(error,
                        "the model does not fit: a rank needs %s for weights and %s to run them, "
                        "and may use %s; add ranks, raise --gpu-memory-utilization, or lower "
                        "--max-num-batched-tokens and --max-num-seqs",
                        lks_bytes((int64_t)plan->weights).text,
                        lks_bytes(fixed - (int64_t)plan->weights).text,
                        lks_bytes((int64_t)budget).text);
    }
    int64_t asked = 1 + lks_divide_up(settings->kv_cache_tokens, LKS_PAGE_TOKENS);
    if (asked > fitting) {
        return LKS_FAIL(error, "--kv-cache-tokens is %s but only %s fit beside the model",
                        lks_count(settings->kv_cache_tokens).text,
                        lks_count((fitting - 1) * LKS_PAGE_TOKENS).text);
    }
    capacity->pages =
        (int)(settings->kv_cache_tokens ? asked : lks_min(fitting, useful_pages(shape, capacity)));
    return true;
}

bool lks_fit_model_len(const lks_settings *settings, lks_capacity *capacity, lks_error *error) {
    int64_t tokens = (int64_t)(capacity->pages - 1) * LKS_PAGE_TOKENS;
    if (capacity->pages > lks_most_pages_seen(capacity->groups[0])) {
        return true; /* the widest window fits, and it slides along a sequence of any length */
    }
    if (settings->max_model_len > tokens) {
        return LKS_FAIL(error,
                        "--max-model-len is %s but the cache holds only %s tokens; lower it, or "
                        "give the cache more room",
                        lks_count(settings->max_model_len).text, lks_count(tokens).text);
    }
    capacity->max_model_len = (int)lks_min(capacity->max_model_len, tokens);
    return true;
}

/* Rough rates are enough: for a long sequence of a real model, one way is several times the faster.
 */
lks_swap_space lks_plan_swap(const lks_rank_shape *shape, const lks_settings *settings,
                             size_t weights) {
    bool on_gpu = shape->device == LKS_DEVICE_CUDA;
    double operations = on_gpu ? 500e12 : 500e9; /* a second, as is the next */
    double bytes = on_gpu ? 25e9 : 5e9;
    double copy_seconds = on_gpu ? 4e-6 : 1e-6;
    double least_token_seconds = 2e-6; /* in a model so small that launching is all its work */

    lks_feed_forward_description layer = lks_architecture_experts(shape->architecture);
    double used = layer.experts ? (double)layer.top_k / layer.experts : 1;
    double token_seconds = fmax(least_token_seconds, used * (double)weights / operations);
    lks_swap_space space = {
        .bytes = (int64_t)ldexp(settings->swap_space, 30),
        .copy_cost = 2 * copy_seconds / token_seconds,
        .byte_cost = 2 / bytes / token_seconds,
    };
    lks_cache cache = describe_cache(shape);
    for (int pool = 0; pool < LKS_POOLS; pool++) {
        space.page_bytes[pool] = (int64_t)lks_cache_page_bytes(&cache, pool);
    }
    return space;
}
