#include "kernels/cpu/tree.h"

#include "kernels/cpu/cpu.h"

enum {
    BLOCK = 256,
    TASK_VALUES = 64 * BLOCK,
};

#if defined(__x86_64__)
__attribute__((target_clones("avx2", "default")))
#endif
static void
add_pair(lks_bf16 *sums, const lks_bf16 *left, const lks_bf16 *right, int count) {
#pragma omp simd
    for (int i = 0; i < count; i++) {
        sums[i] = lks_to_bf16(lks_from_bf16(left[i]) + lks_from_bf16(right[i]));
    }
}

void lks_cpu_add_in_tree(lks_bf16 *sums, const lks_bf16 *const *terms, int count, size_t length) {
    static const lks_bf16 zeros[BLOCK];
    for (size_t first = 0; first < length; first += BLOCK) {
        int width = (int)lks_min(BLOCK, (int64_t)(length - first));
        const lks_bf16 *nodes[LKS_LEAVES];
        for (int i = 0; i < LKS_LEAVES; i++) {
            nodes[i] = i < count && terms[i] ? terms[i] + first : zeros;
        }
        lks_bf16 parents[LKS_LEAVES / 2][BLOCK];
        for (int pairs = count / 2; pairs > 0; pairs /= 2) {
            for (int i = 0; i < pairs; i++) {
                add_pair(parents[i], nodes[2 * i], nodes[2 * i + 1], width);
                nodes[i] = parents[i];
            }
        }
        memmove(sums + first, nodes[0], sizeof *sums * width);
    }
}

static void sum_part(lks_cpu_worker *worker, const void *context, int index) {
    (void)worker;
    const lks_sum_tree_args *args = context;
    size_t first = (size_t)index * TASK_VALUES;
    const lks_bf16 *terms[LKS_LEAVES];
    for (int i = 0; i < args->count; i++) {
        terms[i] = args->terms + i * args->length + first;
    }
    lks_cpu_add_in_tree(args->output + first, terms, args->count,
                        lks_min(TASK_VALUES, (int64_t)(args->length - first)));
}

void lks_cpu_sum_tree(lks_device *device, const lks_sum_tree_args *args) {
    lks_cpu_run(device, sum_part, args, (int)lks_divide_up((int64_t)args->length, TASK_VALUES),
                (int64_t)args->count * TASK_VALUES / 2);
}
