/* Sampling as kernels/sampling.h defines it, a block for each row. */
#include "kernels/cuda/heats.cuh"

/* Probabilities are summed as integers, so that the order of the terms does not matter. */
static __device__ unsigned long long mass_of(float log_ratio) {
    return __float2ull_rn(__expf(log_ratio) * 0x1p38f);
}

/* The candidate with the largest scaled logit plus noise. */
static __device__ int race(const candidates &row, candidate top, float inverse_temperature,
                           uint64_t noise_key) {
    candidate winner = {lks_gumbel(lks_noise_uniform(noise_key, top.token)), top.token};
    row.for_each([&](candidate one) {
        float scaled = (one.value - top.value) * inverse_temperature;
        if (scaled + LKS_GUMBEL_MAX < winner.value) {
            return;
        }
        float uniform = lks_noise_uniform(noise_key, one.token);
        if (best_possible(scaled, uniform) >= winner.value) {
            winner.consider({scaled + lks_gumbel(uniform), one.token});
        }
    });
    return winner.best_in_block().token;
}

/* `heats` is null unless the row has had them. */
static __device__ int draw(candidates row, uint64_t noise_key, const heat_results *heats) {
    const lks_sampling &sampling = row.sampling;
    candidate thread_best = heats ? finalist(row, heats->likeliest) : row.best_of_thread();
    candidate top = thread_best.best_in_block();
    if (!isfinite(top.value)) {
        return LKS_NO_TOKEN;
    }
    if (sampling.temperature == 0) {
        return top.token;
    }
    if (sampling.min_p > 0) {
        row.floor = fmaxf(row.floor, top.value + sampling.temperature * logf(sampling.min_p));
    }
    if (sampling.top_k > 0 && sampling.top_k < row.vocabulary) {
        row.narrow_to(sampling.top_k, thread_best);
        float kth = kth_largest([&](auto use) { row.for_each(use); }, sampling.top_k);
        row.floor = fmaxf(row.floor, kth);
    }

    /* A winner outside the nucleus takes everything no likelier with it, and the race is run again
     * with the same noise. That ends on the nucleus's own winner, in 1 + ln(1 / top_p) rounds on
     * average, and at the latest on the top token. */
    float inverse_temperature = 1 / sampling.temperature;
    unsigned long long total = 0;
    for (;; heats = nullptr) {
        int token = heats ? run_final(row, *heats, top, noise_key)
                          : race(row, top, inverse_temperature, noise_key);
        if (sampling.top_p >= 1 || token == top.token) {
            return token;
        }
        float value = row.at(token).value;
        unsigned long long all = 0;
        unsigned long long above = 0;
        row.for_each([&](candidate one) {
            unsigned long long mass = mass_of((one.value - top.value) * inverse_temperature);
            all += mass;
            above += one.value > value && one.token != token ? mass : 0;
        });
        total = total ? total : reduce_block(all, plus(), 0ull);
        above = reduce_block(above, plus(), 0ull);
        if (above == 0 || (double)above < (double)sampling.top_p * (double)total) {
            return token;
        }
        row.floor = nextafterf(fmaxf(value, row.floor), INFINITY);
    }
}

/* Draws from the edited logits, and then puts the raw ones back. */
static __device__ int draw_edited(candidates row, float *logits, const lks_logit_edit *edits,
                                  const lks_sample_row &request, const heat_results *heats) {
    constexpr int ROUNDS = LKS_MAX_LOGIT_EDITS / SAMPLE_THREADS;
    float raw[ROUNDS] = {};
#pragma unroll
    for (int round = 0, i = threadIdx.x; round < ROUNDS; round++, i += SAMPLE_THREADS) {
        if (i < request.edits) {
            raw[round] = logits[edits[i].token];
            logits[edits[i].token] = raw[round] + edits[i].bias;
        }
    }
    __syncthreads();
    int token = draw(row, request.noise_key, heats);
    __syncthreads();
#pragma unroll
    for (int round = 0, i = threadIdx.x; round < ROUNDS; round++, i += SAMPLE_THREADS) {
        if (i < request.edits) {
            logits[edits[i].token] = raw[round];
        }
    }
    __syncthreads();
    return token;
}

static __device__ void score(candidates row, int token, int alternatives, lks_sample *result) {
    candidate thread_best = row.best_of_thread();
    float top = thread_best.best_in_block().value;
    float value = token == LKS_NO_TOKEN ? NAN : row.logits[token];
    float sum = 0;
    int likelier = 0;
    row.for_each([&](candidate one) {
        sum += __expf(one.value - top);
        likelier += one.value > value;
    });
    float log_sum = logf(reduce_block(sum, plus(), 0.0f));
    likelier = reduce_block(likelier, plus(), 0);
    if (threadIdx.x == 0) {
        result->logprob = value - top - log_sum;
        result->rank = 1 + likelier;
    }
    if (alternatives > 0) {
        row.narrow_to(alternatives, thread_best);
    }
    candidate last = {INFINITY, LKS_NO_TOKEN};
    for (int i = 0; i < alternatives; i++) {
        candidate next;
        row.for_each([&](candidate one) {
            if (last.precedes(one)) {
                next.consider(one);
            }
        });
        last = next.best_in_block();
        if (threadIdx.x == 0) {
            result->top_tokens[i] = last.token;
            result->top_logprobs[i] = last.value - top - log_sum;
        }
    }
}

static __global__ void __launch_bounds__(SAMPLE_THREADS) sample(lks_sample_args args) {
    __shared__ shortlist list;
    admit_successor();
    const lks_sample_row request = args.rows[blockIdx.x];
    await_predecessor();
    float *logits = args.logits + (size_t)blockIdx.x * args.stride;
    candidates raw = {logits, args.vocabulary, nullptr, request.sampling, &list};

    int token = request.forced_token;
    if (token == LKS_NO_TOKEN) {
        token = draw_edited(drawable(args, request, &list), logits, args.edits + request.first_edit,
                            request, has_heats(args, request) ? &heats_of(args) : nullptr);
    }
    if (threadIdx.x == 0) {
        args.samples[blockIdx.x].token = token;
    }
    if (request.logprobs >= 0) {
        score(raw, token, request.logprobs, args.samples + blockIdx.x);
    }
}

void lks_cuda_sample(lks_device *device, const lks_sample_args *args) {
    launch(device, "run_heats", run_heats, {dim3(args->count, HEATS), HEAT_THREADS}, *args);
    launch(device, "sample", sample, {args->count, SAMPLE_THREADS}, *args);
}

static __global__ void remember(lks_remember_args args) {
    await_predecessor();
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= args.count || args.rows[i].forced_token != LKS_NO_TOKEN) {
        return;
    }
    int slot = args.rows[i].slot;
    int token = args.samples[i].token;
    args.last_tokens[slot] = token;
    if (token != LKS_NO_TOKEN && lks_sampling_has_penalties(&args.rows[i].sampling)) {
        uint16_t &history = args.histories[(size_t)slot * args.stride + token];
        history += (history & LKS_HISTORY_COUNT) < LKS_HISTORY_COUNT;
    }
}

void lks_cuda_remember(lks_device *device, const lks_remember_args *args) {
    launch(device, "remember", remember, {blocks_for(args->count, 128), 128}, *args);
}
