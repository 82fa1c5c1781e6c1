#include "launcher/bench/op_trial.h"

#include "base/arena.h"
#include "base/memory.h"
#include "launcher/bench/dummy_matrices.h"

enum {
    MOST_PASSES = 32,
    REPEATS = 5,
    UNCACHED_BYTES = 512 << 20, /* what the passes take together, if they can */
    ROPE_THETA = 10000,
};

/* Inputs deviate by 1, and few pass 16. */
static const float static_scale = 16 / LKS_FP8_MAX;

/* What one pass works on. An op leaves empty what it has no use for. */
typedef struct {
    lks_bf16 *input; /* [tokens, inputs], or a whole context of them */
    void *output, *scratch;
    lks_matrix weight;
    lks_fp8 *codes;
    lks_scaling scaling;
    lks_kv_cache cache;
} pass_memory;

typedef struct {
    lks_device *device;
    lks_op_case which;
    lks_attention_shape shape;
    int sequences, passes;
    pass_memory memory[MOST_PASSES];
    /* Shared by the passes. */
    int32_t *counting; /* 0, 1, 2, ...: positions, and the page table */
    int32_t *slots;    /* [sequences, context] */
    float *frequencies;
    lks_attention_item *items;
    int item_count;
    lks_sample_row *rows;
} trial;

static int table_width(const trial *self) {
    return (int)lks_divide_up(self->which.context, LKS_PAGE_TOKENS);
}

static size_t counted(const trial *self) {
    return lks_max(self->which.context, (int64_t)self->sequences * table_width(self));
}

static size_t most_items(const trial *self) {
    return self->which.op == LKS_TRIAL_DECODE
               ? lks_decode_items_limit(&self->shape, self->sequences)
               : self->which.context;
}

/* ---- Memory ---- */

static void place_product(const lks_op_case *which, lks_arena *arena, pass_memory *memory) {
    size_t tokens = which->tokens;
    lks_quantisation kind = which->format.activations;
    memory->weight = lks_take_matrices(arena, which->format, 1, which->outputs, which->inputs);
    memory->codes = LKS_TAKE(arena, lks_fp8, kind ? tokens * which->inputs : 0);
    memory->scaling = (lks_scaling){
        kind, LKS_TAKE(arena, float, 1 + tokens * lks_scales_for(kind, which->inputs))};
    memory->scratch = LKS_TAKE(arena, lks_bf16, which->gate ? tokens * which->outputs : 0);
}

static void place_cache(const trial *self, lks_arena *arena, pass_memory *memory) {
    lks_dtype dtype = self->which.cache_dtype;
    size_t blocks = 2 * (size_t)self->shape.kv_heads * self->sequences * table_width(self);
    memory->cache = (lks_kv_cache){
        .pages = lks_arena_take(arena, blocks * lks_kv_block_bytes(dtype, self->shape.head_dim)),
        .page_table = self->counting,
        .table_width = table_width(self),
        .dtype = dtype,
        .key_scale = 1,
        .value_scale = 1,
    };
    memory->scratch = lks_arena_take(arena, lks_attention_scratch_bytes(&self->shape));
}

static int input_rows(const lks_op_case *which) {
    /* Two rows of BF16 make one of random floats. */
    return (int)lks_max(which->context,
                        (int64_t)which->tokens * (which->op == LKS_TRIAL_SAMPLE ? 2 : 1));
}

static pass_memory place_pass(const trial *self, lks_arena *arena) {
    const lks_op_case *which = &self->which;
    size_t tokens = which->tokens;
    size_t value_bytes = which->output_dtype == LKS_F32 ? sizeof(float) : sizeof(lks_bf16);
    pass_memory memory = {0};
    memory.input = LKS_TAKE(arena, lks_bf16, (size_t)input_rows(which) * which->inputs);
    memory.output = lks_arena_take(arena, value_bytes * tokens * which->outputs);
    if (which->op == LKS_TRIAL_LINEAR) {
        place_product(which, arena, &memory);
    } else if (which->op == LKS_TRIAL_ADD_NORM) {
        memory.scratch = LKS_TAKE(arena, lks_bf16, tokens * which->inputs);
    } else if (which->op == LKS_TRIAL_SAMPLE) {
        memory.scratch = LKS_TAKE(arena, lks_sample, tokens);
    } else {
        place_cache(self, arena, &memory);
    }
    return memory;
}

static void place(trial *self, lks_arena *arena) {
    self->counting = LKS_TAKE(arena, int32_t, counted(self));
    self->slots = LKS_TAKE(arena, int32_t, (size_t)self->sequences * self->which.context);
    self->frequencies = LKS_TAKE(arena, float, self->shape.head_dim / 2);
    self->items = LKS_TAKE(arena, lks_attention_item, most_items(self));
    self->rows = LKS_TAKE(arena, lks_sample_row, self->which.tokens);
    for (int pass = 0; pass < self->passes; pass++) {
        self->memory[pass] = place_pass(self, arena);
    }
}

/* ---- The ops ---- */

static void rotate(const trial *self, const pass_memory *memory, int sequence) {
    const lks_bf16 *norm = self->which.attention.head_norms ? memory->output : NULL;
    lks_rotate_args args = {.qkv = memory->input,
                            .positions = self->counting,
                            .slots = self->slots + (size_t)sequence * self->which.context,
                            .query_norm = norm,
                            .key_norm = norm,
                            .epsilon = 1e-6f,
                            .frequencies = self->frequencies,
                            .magnitude = 1,
                            .cache = memory->cache,
                            .shape = self->shape,
                            .tokens = self->which.context};
    self->device->ops->rotate(self->device, &args);
}

static void attend(const trial *self, const pass_memory *memory) {
    const lks_ops *ops = self->device->ops;
    lks_attention_args args = {.qkv = memory->input,
                               .output = memory->output,
                               .cache = memory->cache,
                               .shape = self->shape,
                               .scale = 1 / sqrtf((float)self->shape.head_dim),
                               .items = self->items,
                               .count = self->item_count,
                               .sequences = self->sequences,
                               .scratch = memory->scratch};
    (self->which.op == LKS_TRIAL_DECODE ? ops->decode_attention
                                        : ops->prefill_attention)(self->device, &args);
}

static void multiply(const trial *self, const pass_memory *memory) {
    lks_linear_args args = {.input = memory->scaling.kind ? (void *)memory->codes : memory->input,
                            .input_scaling = memory->scaling,
                            .weight = memory->weight,
                            .gate = self->which.gate,
                            .scratch = memory->scratch,
                            .output = memory->output,
                            .output_dtype = self->which.output_dtype,
                            .tokens = self->which.tokens};
    self->device->ops->linear(self->device, &args);
}

static void add_norm(const trial *self, const pass_memory *memory) {
    lks_add_norm_args args = {.input = memory->input,
                              .residual = memory->scratch,
                              .weight = memory->input,
                              .epsilon = 1e-6f,
                              .output = memory->output,
                              .tokens = self->which.tokens,
                              .hidden = self->which.inputs};
    self->device->ops->add_norm(self->device, &args);
}

static void sample(const trial *self, const pass_memory *memory) {
    lks_sample_args args = {.logits = (void *)memory->input,
                            .rows = self->rows,
                            .samples = memory->scratch,
                            .count = self->which.tokens,
                            .vocabulary = self->which.inputs,
                            .stride = self->which.inputs};
    self->device->ops->sample(self->device, &args);
}

static void queue_passes(void *context) {
    const trial *self = context;
    for (const pass_memory *memory = self->memory; memory < self->memory + self->passes; memory++) {
        switch (self->which.op) {
        case LKS_TRIAL_LINEAR:
            multiply(self, memory);
            break;
        case LKS_TRIAL_ADD_NORM:
            add_norm(self, memory);
            break;
        case LKS_TRIAL_ROTATE:
            rotate(self, memory, 0);
            break;
        case LKS_TRIAL_SAMPLE:
            sample(self, memory);
            break;
        default:
            attend(self, memory);
        }
    }
}

/* ---- Contents ---- */

/* Frees `source`. */
static void upload(const trial *self, void *target, void *source, size_t bytes) {
    lks_device_copy(self->device, target, source, bytes);
    self->device->runtime->finish(self->device, &(lks_error){{0}}); /* the last wait reports */
    free(source);
}

static void fill_tables(trial *self) {
    const lks_op_case *which = &self->which;
    size_t places = (size_t)self->sequences * which->context, pairs = self->shape.head_dim / 2;
    int32_t *counting = LKS_NEW(int32_t, counted(self)), *slots = LKS_NEW(int32_t, places);
    float *frequencies = LKS_NEW(float, pairs);
    for (size_t i = 0; i < counted(self); i++) {
        counting[i] = (int32_t)i;
    }
    for (size_t i = 0; i < places; i++) {
        slots[i] = (int32_t)(i / which->context);
    }
    for (size_t i = 0; i < pairs; i++) {
        frequencies[i] = powf(ROPE_THETA, -(float)i / (float)pairs);
    }
    upload(self, self->counting, counting, sizeof *counting * counted(self));
    upload(self, self->slots, slots, sizeof *slots * places);
    upload(self, self->frequencies, frequencies, sizeof *frequencies * pairs);
}

static void fill_items(trial *self) {
    bool decodes = self->which.op == LKS_TRIAL_DECODE;
    int tokens = decodes ? 1 : self->which.context;
    lks_chunk *chunks = LKS_NEW(lks_chunk, self->sequences);
    for (int i = 0; i < self->sequences; i++) {
        chunks[i] = (lks_chunk){i, self->which.context - tokens, tokens};
    }
    lks_attention_item *items = LKS_NEW(lks_attention_item, most_items(self));
    self->item_count = (decodes ? lks_plan_decode : lks_plan_prefill)(&self->shape, chunks,
                                                                      self->sequences, items);
    upload(self, self->items, items, sizeof *items * self->item_count);
    free(chunks);
}

static void fill_sample_rows(const trial *self) {
    lks_sample_row *rows = LKS_NEW(lks_sample_row, self->which.tokens);
    for (int i = 0; i < self->which.tokens; i++) {
        rows[i] =
            (lks_sample_row){.sampling = {.temperature = 1, .top_p = 1, .repetition_penalty = 1},
                             .forced_token = LKS_NO_TOKEN,
                             .logprobs = -1,
                             .noise_key = lks_random(0, i)};
    }
    upload(self, self->rows, rows, sizeof *rows * self->which.tokens);
}

static void fill_pass(const trial *self, const pass_memory *memory, uint64_t key) {
    lks_device *device = self->device;
    const lks_op_case *which = &self->which;
    lks_fill_rows(device, memory->input, input_rows(which), which->inputs, lks_dummy_of(key, 1));
    if (memory->weight.data) {
        lks_fill_matrices(device, memory->weight, 1, key);
    }
    if (memory->scaling.kind) {
        lks_device_copy(device, memory->scaling.scales, &static_scale, sizeof static_scale);
        device->ops->quantise(device,
                              &(lks_quantise_args){memory->input, memory->codes, memory->scaling,
                                                   which->tokens, which->inputs});
    }
    if (which->context > 0) { /* its first values serve as the heads' norms */
        lks_fill_rows(device, memory->output, 1, self->shape.head_dim, lks_dummy_of(key, 1));
    }
    for (int sequence = 0; which->context > 0 && sequence < self->sequences; sequence++) {
        rotate(self, memory, sequence);
    }
}

static void fill(trial *self) {
    if (self->which.context > 0) {
        fill_tables(self);
        fill_items(self);
    }
    fill_sample_rows(self);
    for (int pass = 0; pass < self->passes; pass++) {
        fill_pass(self, &self->memory[pass], lks_random(1, pass));
    }
}

bool lks_time_op(lks_device *device, const lks_op_case *which, lks_summary *seconds,
                 lks_error *error) {
    const lks_attention_description *attention = &which->attention;
    trial self = {
        .device = device,
        .which = *which,
        .shape = {attention->heads, attention->kv_heads, attention->head_dim,
                  device->attention_parallelism},
        .sequences = which->op == LKS_TRIAL_DECODE ? which->tokens : 1,
    };
    lks_arena one = {0}, all = {0};
    place_pass(&self, &one);
    int most = device->kind == LKS_DEVICE_CPU ? 2 : MOST_PASSES;
    self.passes = (int)lks_min(lks_divide_up(UNCACHED_BYTES, (int64_t)one.used), most);
    place(&self, &all);
    all = (lks_arena){.base = device->runtime->allocate(device, all.used, error),
                      .capacity = all.used};
    if (!all.base) {
        return LKS_FAIL_WITHIN(error, "%s", which->name);
    }
    place(&self, &all);
    fill(&self);
    *seconds = lks_time_work(
        device, &(lks_timed_work){.queue = queue_passes, .context = &self, .repeats = REPEATS});
    seconds->median /= self.passes;
    bool ok = device->runtime->finish(device, error);
    device->runtime->release(device, all.base);
    return ok;
}
