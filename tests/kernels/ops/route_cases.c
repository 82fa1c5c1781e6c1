#include "tests/kernels/ops/harness.h"

enum {
    PADDING_SLOT = 5
};

/* A case's tokens take these in turn. */
typedef enum {
    ORDINARY,
    FEW_VALUES, /* so that there are ties within the chosen, and at their edge */
    ALL_EQUAL,
    FAR_FROM_ZERO, /* where exp overflows or vanishes unless the peak is taken off */
    PADDING,
    SOME_NOT_FINITE,
    NONE_FINITE,
    TOKEN_KINDS,
} token_kind;

static void draw_logits(op_test *test, int token, float *logits, int experts) {
    static const float not_finite[] = {NAN, INFINITY, -INFINITY};
    token_kind kind = token % TOKEN_KINDS;
    int round = token / TOKEN_KINDS;
    for (int i = 0; i < experts; i++) {
        logits[i] = random_between(&test->random, -6, 6);
        if (kind == FEW_VALUES) {
            logits[i] = floorf(logits[i]);
        } else if (kind == ALL_EQUAL) {
            logits[i] = (float)round;
        } else if (kind == FAR_FROM_ZERO) {
            logits[i] += round % 2 ? 500 : -500;
        } else if (kind == PADDING || kind == NONE_FINITE) {
            logits[i] = not_finite[round % 3];
        } else if (kind == SOME_NOT_FINITE && logits[i] > 3) {
            logits[i] = not_finite[random_below(&test->random, 3)];
        }
    }
}

static void check_distinct(op_test *test, const lks_route_args *args, int token,
                           const lks_expert_route *routes) {
    bool taken[LKS_MAX_EXPERTS] = {0};
    for (int place = 0; place < args->top_k; place++) {
        int expert = routes[place].expert;
        bool valid = expert >= 0 && expert < args->experts && !taken[expert];
        expect(test, valid, "expert[%d][%d] is %d, invalid or repeated", token, place, expert);
        taken[valid ? expert : 0] = true;
    }
}

static void check_choice(op_test *test, const lks_route_args *args, int token, const float *logits,
                         const lks_expert_route *routes) {
    int chosen[LKS_MAX_TOP_K] = {0};
    double total = 0;
    for (int expert = 0; expert < args->experts; expert++) {
        int place = 0;
        for (int other = 0; other < args->experts && place < args->top_k; other++) {
            place +=
                other < expert ? logits[other] >= logits[expert] : logits[other] > logits[expert];
        }
        if (place < args->top_k) {
            chosen[place] = expert;
        }
        total += place < args->top_k || !args->renormalise ? exp((double)logits[expert]) : 0;
    }
    for (int place = 0; place < args->top_k; place++) {
        expect(test, routes[place].expert == chosen[place], "expert[%d][%d] is %d, not %d", token,
               place, routes[place].expert, chosen[place]);
        double weight = exp((double)logits[chosen[place]]) / total;
        expect_within(test, "weight", token, place, routes[place].weight,
                      around(weight, 0x1p-17 * weight));
    }
}

static void check_token(op_test *test, const lks_route_args *args, int token, const float *logits,
                        const lks_expert_route *routes) {
    token_kind kind = token % TOKEN_KINDS;
    if (kind < PADDING) {
        check_choice(test, args, token, logits, routes);
    } else if (kind > PADDING) {
        check_distinct(test, args, token, routes);
    }
    for (int place = 0; kind == PADDING && place < args->top_k; place++) {
        expect(test, routes[place].expert == LKS_NO_EXPERT && routes[place].weight == 0,
               "the padding token %d has a route", token);
    }
}

static void check_route(op_test *test, lks_route_args args, bool biased) {
    size_t scope =
        begin_case(test, "route tokens=%d experts=%d stride=%d top_k=%d renormalise=%d bias=%d",
                   args.tokens, args.experts, args.stride, args.top_k, args.renormalise, biased);
    size_t count = (size_t)args.tokens * args.stride;
    float *logits = HOST(test, float, count);
    int32_t *slots = HOST(test, int32_t, args.tokens);
    for (size_t i = 0; i < count; i++) {
        logits[i] = 1000; /* it wins if what lies past the experts is read */
    }
    for (int token = 0; token < args.tokens; token++) {
        draw_logits(test, token, logits + (size_t)token * args.stride, args.experts);
        slots[token] = token % TOKEN_KINDS == PADDING ? PADDING_SLOT : 2 * token;
    }
    args.logits = INPUT(test, logits, count);
    if (biased) {
        const lks_bf16 *bias = random_bf16(test, args.experts, 0, 3);
        args.bias = INPUT(test, bias, args.experts);
        for (size_t i = 0; i < count; i++) {
            logits[i] +=
                (int)(i % args.stride) < args.experts ? lks_from_bf16(bias[i % args.stride]) : 0;
        }
    }
    args.slots = INPUT(test, slots, args.tokens);
    args.padding_slot = PADDING_SLOT;
    args.routes = device_output(test, sizeof *args.routes * args.tokens * args.top_k);
    test->device->ops->route(test->device, &args);
    const lks_expert_route *routes = download(test, args.routes);
    for (size_t token = 0; token < (size_t)args.tokens; token++) {
        check_token(test, &args, (int)token, logits + token * args.stride,
                    routes + token * args.top_k);
    }
    end_case(test, scope);
}

/* With a temperature, and a scale for each expert. */
static void check_scaled(op_test *test, bool renormalise) {
    enum {
        TOKENS = 9,
        EXPERTS = 40,
        TOP_K = 4,
        TEMPERATURE = 8
    };
    size_t scope = begin_case(test, "route with scales renormalise=%d", renormalise);
    float logits[TOKENS * EXPERTS], cooled[TOKENS * EXPERTS];
    for (int i = 0; i < TOKENS * EXPERTS; i++) {
        logits[i] = random_between(&test->random, -30, 30);
        cooled[i] = logits[i] / TEMPERATURE;
    }
    const lks_bf16 *scales = random_bf16(test, EXPERTS, 1, 0.5f);
    lks_route_args args = {.logits = INPUT(test, logits, LKS_LENGTH(logits)),
                           .slots = INPUT(test, HOST(test, int32_t, TOKENS), TOKENS),
                           .padding_slot = PADDING_SLOT,
                           .routes = device_output(test, sizeof *args.routes * TOKENS * TOP_K),
                           .renormalise = renormalise,
                           .temperature = TEMPERATURE,
                           .expert_scales = INPUT(test, scales, EXPERTS),
                           .tokens = TOKENS,
                           .experts = EXPERTS,
                           .stride = EXPERTS,
                           .top_k = TOP_K};
    test->device->ops->route(test->device, &args);
    lks_expert_route *routes = download(test, args.routes);
    for (size_t i = 0; i < (size_t)TOKENS * TOP_K; i++) {
        routes[i].weight /= lks_from_bf16(scales[(unsigned)routes[i].expert % EXPERTS]);
    }
    for (size_t token = 0; token < TOKENS; token++) {
        check_choice(test, &args, (int)token, cooled + token * EXPERTS, routes + token * TOP_K);
    }
    end_case(test, scope);
}

void route_cases(op_test *test) {
    static const struct {
        int tokens, experts, stride, top_k;
    } shapes[] = {
        {0, 8, 8, 2},       {1, 128, 128, 8},   {43, 1, 8, 1},       {43, 7, 8, 3},
        {43, 16, 32, 16},   {43, 33, 40, 1},    {1501, 128, 128, 8}, {43, 257, 288, 6},
        {43, 512, 512, 10}, {43, 512, 520, 16},
    };
    for (size_t i = 0; i < LKS_LENGTH(shapes); i++) {
        lks_route_args args = {.tokens = shapes[i].tokens,
                               .experts = shapes[i].experts,
                               .stride = shapes[i].stride,
                               .top_k = shapes[i].top_k};
        check_route(test, args, false);
        args.renormalise = true;
        check_route(test, args, false);
        args.renormalise = i % 2;
        check_route(test, args, true);
    }
    check_scaled(test, false);
    check_scaled(test, true);
}
