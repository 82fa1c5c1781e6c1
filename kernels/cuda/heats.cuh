/* The first race of a draw, run in heats so that a row has several multiprocessors.
 *
 * A heat takes a fixed share of the vocabulary, and finds its likeliest token and its winner. The
 * sampler then has only those to look at, unless a filter needs more. */
#pragma once

#include "kernels/cuda/candidates.cuh"

constexpr int HEATS = LKS_MAX_TOP_LOGPROBS / 2;
constexpr int HEAT_THREADS = 512;

/* LKS_NO_TOKEN where a heat had no runner. They wait in the room for the row's alternatives. */
struct heat_results {
    int32_t likeliest[HEATS], winners[HEATS];
};

__device__ inline heat_results &heats_of(const lks_sample_args &args) {
    return *reinterpret_cast<heat_results *>(args.samples[blockIdx.x].top_tokens);
}

/* Edits and these filters decide who runs, so they come first. */
__device__ inline bool has_heats(const lks_sample_args &args, const lks_sample_row &request) {
    const lks_sampling &sampling = request.sampling;
    bool filtered = sampling.min_p > 0 || (sampling.top_k > 0 && sampling.top_k < args.vocabulary);
    return request.forced_token == LKS_NO_TOKEN && request.edits == 0 &&
           (sampling.temperature == 0 || !filtered);
}

/* The block's row, with its penalties and its mask. */
__device__ inline candidates drawable(const lks_sample_args &args, const lks_sample_row &request,
                                      shortlist *list) {
    bool penalised = lks_sampling_has_penalties(&request.sampling);
    return {args.logits + (size_t)blockIdx.x * args.stride,
            args.vocabulary,
            penalised ? args.histories + (size_t)request.slot * args.stride : nullptr,
            request.sampling,
            list,
            request.masked ? lks_mask_of_row(&args, blockIdx.x) : nullptr};
}

/* A cheap bound on a scaled logit plus its noise. */
__device__ inline float best_possible(float scaled, float uniform) {
    constexpr float SLACK = 0.01f; /* far above the fast logarithm's error */
    return scaled - __logf(uniform) + SLACK;
}

/* Calls use(first token, their logits) for a thread's fours of the block's heat. A token that is
 * out has -INFINITY, and all of a warp's lanes make each call together. */
template <typename Use>
__device__ void for_each_four(const candidates &row, Use use) {
    constexpr int STRIDE = 4 * HEAT_THREADS;
    const int share = (row.vocabulary + 4 * HEATS - 1) / (4 * HEATS) * 4;
    const int end = min(row.vocabulary, (int)(blockIdx.y + 1) * share);
    int first = blockIdx.y * share + 4 * threadIdx.x;
    float4 next = row.load_four(first);
    for (; first - 4 * (int)(threadIdx.x % WARP) < end; first += STRIDE) {
        float values[] = {next.x, next.y, next.z, next.w};
        next = first + STRIDE < end ? row.load_four(first + STRIDE) : float4{};
#pragma unroll
        for (int i = 0; i < 4; i++) {
            values[i] = first + i < end ? fmaxf(values[i], -INFINITY) : -INFINITY;
        }
        use(first, values);
    }
}

/* The exact noise is dear, so a warp works it out only for tokens that could beat its best. */
__device__ inline int run_heat(const candidates &row, candidate top, uint64_t noise_key) {
    const float inverse_temperature = 1 / row.sampling.temperature;
    candidate winner = {lks_gumbel(lks_noise_uniform(noise_key, top.token)), top.token};
    float to_beat = winner.value;
    for_each_four(row, [&](int first, float(&values)[4]) {
        bool hopeful = false;
#pragma unroll
        for (float &value : values) {
            value = (value - top.value) * inverse_temperature;
            hopeful |= value + LKS_GUMBEL_MAX >= to_beat;
        }
        if (!__any_sync(ALL_LANES, hopeful)) {
            return;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float uniform = lks_noise_uniform(noise_key, first + i);
            if (__any_sync(ALL_LANES, best_possible(values[i], uniform) >= to_beat)) {
                winner.consider({values[i] + lks_gumbel(uniform), first + i});
                to_beat = value_of(__reduce_max_sync(ALL_LANES, order_of(winner.value)));
            }
        }
    });
    return winner.best_in_block().token;
}

/* The grid is (rows, heats). */
static __global__ void __launch_bounds__(HEAT_THREADS) run_heats(lks_sample_args args) {
    admit_successor();
    const lks_sample_row request = args.rows[blockIdx.x];
    await_predecessor();
    if (!has_heats(args, request)) {
        return;
    }
    const candidates row = drawable(args, request, nullptr);
    candidate top;
    for_each_four(row, [&](int first, float(&values)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            top = values[i] > top.value ? candidate{values[i], first + i} : top;
        }
    });
    top = top.best_in_block();
    bool races = isfinite(top.value) && row.sampling.temperature > 0;
    int winner = races ? run_heat(row, top, request.noise_key) : LKS_NO_TOKEN;
    if (threadIdx.x == 0) {
        heats_of(args).likeliest[blockIdx.y] = top.token;
        heats_of(args).winners[blockIdx.y] = winner;
    }
}

/* Thread h gets heat h's. */
__device__ inline candidate finalist(const candidates &row, const int32_t (&tokens)[HEATS]) {
    int token = threadIdx.x < HEATS ? tokens[threadIdx.x] : LKS_NO_TOKEN;
    return token == LKS_NO_TOKEN ? candidate{} : row.at(token);
}

__device__ inline int run_final(const candidates &row, const heat_results &heats, candidate top,
                                uint64_t noise_key) {
    candidate own = finalist(row, heats.winners);
    if (own.token != LKS_NO_TOKEN) {
        own.value = (own.value - top.value) * (1 / row.sampling.temperature) +
                    lks_gumbel(lks_noise_uniform(noise_key, own.token));
    }
    return own.best_in_block().token;
}
