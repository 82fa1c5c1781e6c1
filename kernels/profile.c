#include "kernels/profile.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

enum {
    /* About 20 MB of timeline. Steps alone then go on to twice as many. */
    MOST_SPANS = 200000,
};

/* A span that has been queued. */
typedef struct {
    lks_span span;
    size_t depth; /* 0 for a step */
    lks_marker *start, *end;
} queued_span;

struct lks_profile {
    lks_device *device;
    const lks_ops *wrapped;
    LKS_ARRAY(queued_span) queued;
    LKS_ARRAY(size_t) open; /* indices in `queued`, from the step inwards */
    LKS_ARRAY(lks_marker *) spare;
    /* A GPU gives intervals as floats, so each is taken from a marker nearby. */
    lks_marker *anchor;
    double anchor_time, last_end;
    lks_profile_results results;
};

static lks_marker *mark(lks_profile *profile) {
    lks_device *device = profile->device;
    lks_marker *marker = profile->spare.count > 0 ? profile->spare.items[--profile->spare.count]
                                                  : device->runtime->create_marker(device);
    device->runtime->mark(device, marker);
    return marker;
}

static void begin(lks_profile *profile, lks_span span) {
    queued_span queued = {.span = span, .depth = profile->open.count, .start = mark(profile)};
    LKS_PUSH(&profile->open, profile->queued.count);
    LKS_PUSH(&profile->queued, queued);
}

lks_profile *lks_span_begin(lks_profile *profile, lks_span_kind kind, const char *name) {
    if (!profile || profile->open.count == 0) {
        return NULL;
    }
    begin(profile, (lks_span){.name = name, .kind = kind});
    return profile;
}

void lks_span_end(lks_profile *const *profile) {
    lks_profile *self = *profile;
    if (self) {
        self->queued.items[self->open.items[--self->open.count]].end = mark(self);
    }
}

void lks_profile_begin_step(lks_device *device, int tokens, int rows) {
    if (device->profile) {
        begin(device->profile, (lks_span){"step", LKS_SPAN_STEP, .tokens = tokens, .rows = rows});
    }
}

void lks_profile_end_step(lks_device *device) {
    lks_span_end(&device->profile);
}

/* ---- Results ---- */

static void add_to_total(lks_profile_results *results, const lks_span *span) {
    size_t i = 0;
    while (i < results->totals.count && strcmp(results->totals.items[i].name, span->name) != 0) {
        i++;
    }
    if (i == results->totals.count) {
        LKS_PUSH(&results->totals, (lks_span_total){.name = span->name, .kind = span->kind});
    }
    results->totals.items[i].calls++;
    results->totals.items[i].seconds += span->end - span->start;
}

static double time_of(const lks_profile *profile, lks_marker *marker) {
    lks_device *device = profile->device;
    return profile->anchor_time + device->runtime->seconds_between(device, profile->anchor, marker);
}

static void collect_span(lks_profile *profile, const queued_span *queued, bool kept) {
    lks_profile_results *results = &profile->results;
    lks_span span = queued->span;
    span.start = time_of(profile, queued->start);
    span.end = time_of(profile, queued->end);
    if (queued->depth == 0) {
        profile->last_end = span.end;
    } else {
        LKS_PUSH(&profile->spare, queued->start);
    }
    LKS_PUSH(&profile->spare, queued->end);
    if (queued->depth <= 1) {
        add_to_total(results, &span);
    }
    if (kept) {
        LKS_PUSH(&results->spans, span);
    }
    results->left_out += !kept;
}

void lks_profile_collect_step(lks_device *device) {
    lks_profile *profile = device->profile;
    if (!profile) {
        return;
    }
    queued_span *queued = profile->queued.items;
    profile->anchor_time = fmax(time_of(profile, queued->start), profile->last_end);
    LKS_PUSH(&profile->spare, profile->anchor);
    profile->anchor = queued->start;
    size_t kept = profile->results.spans.count;
    collect_span(profile, queued, kept / 2 < MOST_SPANS);
    size_t count = 1;
    for (; count < profile->queued.count && queued[count].depth > 0; count++) {
        collect_span(profile, &queued[count], kept < MOST_SPANS);
    }
    profile->queued.count -= count;
    memmove(queued, queued + count, sizeof *queued * profile->queued.count);
}

const lks_profile_results *lks_profile_results_of(const lks_device *device) {
    return device->profile ? &device->profile->results : NULL;
}

/* ---- The table of ops ---- */

#define EACH_OP(X)                                                                                 \
    X(fill_dummy, const lks_fill_dummy_args *)                                                     \
    X(fill_codes, const lks_fill_codes_args *)                                                     \
    X(pack, const lks_matrix *)                                                                    \
    X(embed, const lks_embed_args *)                                                               \
    X(add_norm, const lks_add_norm_args *)                                                         \
    X(quantise, const lks_quantise_args *)                                                         \
    X(linear, const lks_linear_args *)                                                             \
    X(tree_linear, const lks_tree_linear_args *)                                                   \
    X(adapt, const lks_adapt_args *)                                                               \
    X(sum_tree, const lks_sum_tree_args *)                                                         \
    X(gate, const lks_gate_args *)                                                                 \
    X(blend, const lks_blend_args *)                                                               \
    X(cap, const lks_cap_args *)                                                                   \
    X(rotate, const lks_rotate_args *)                                                             \
    X(decode_attention, const lks_attention_args *)                                                \
    X(prefill_attention, const lks_attention_args *)                                               \
    X(delta_rule, const lks_delta_args *)                                                          \
    X(route, const lks_route_args *)                                                               \
    X(experts, const lks_experts_args *)                                                           \
    X(gather, const lks_gather_args *)                                                             \
    X(expect_images, lks_image_heads)                                                              \
    X(prepare_patches, const lks_prepare_patches_args *)                                           \
    X(layer_norm, const lks_layer_norm_args *)                                                     \
    X(linear_gelu, const lks_linear_gelu_args *)                                                   \
    X(rotate_patches, const lks_rotate_patches_args *)                                             \
    X(image_attention, const lks_image_attention_args *)                                           \
    X(move_rows, const lks_move_rows_args *)                                                       \
    X(scatter, const lks_scatter_args *)                                                           \
    X(copy_pages, const lks_copy_pages_args *)                                                     \
    X(sample, const lks_sample_args *)                                                             \
    X(remember, const lks_remember_args *)

#define DEFINE_TIMED(op, arguments)                                                                \
    static void timed_##op(lks_device *device, arguments args) {                                   \
        LKS_SPAN(device, LKS_SPAN_OP, #op);                                                        \
        device->profile->wrapped->op(device, args);                                                \
    }
#define NAME_TIMED(op, arguments) .op = timed_##op,
#define NUMBER(op, arguments) OP_##op,

EACH_OP(DEFINE_TIMED)

static const lks_ops timed_ops = {EACH_OP(NAME_TIMED)};

enum {
    EACH_OP(NUMBER) OPS
};
_Static_assert(sizeof(lks_ops) == OPS * sizeof timed_ops.linear, "add the new op to EACH_OP");

void lks_profile_start(lks_device *device) {
    lks_profile *profile = LKS_NEW(lks_profile, 1);
    profile->device = device;
    profile->wrapped = device->ops;
    profile->anchor = mark(profile);
    device->profile = profile;
    device->ops = &timed_ops;
}

void lks_profile_stop(lks_device *device) {
    lks_profile *profile = device->profile;
    if (!profile) {
        return;
    }
    device->ops = profile->wrapped;
    device->profile = NULL;
    LKS_PUSH(&profile->spare, profile->anchor);
    for (size_t i = 0; i < profile->queued.count; i++) {
        LKS_PUSH(&profile->spare, profile->queued.items[i].start);
        LKS_PUSH(&profile->spare, profile->queued.items[i].end);
    }
    for (size_t i = 0; i < profile->spare.count; i++) {
        device->runtime->destroy_marker(device, profile->spare.items[i]);
    }
    free(profile->spare.items);
    free(profile->queued.items);
    free(profile->open.items);
    free(profile->results.spans.items);
    free(profile->results.totals.items);
    free(profile);
}
