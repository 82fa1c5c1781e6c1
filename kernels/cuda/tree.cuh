/* The sum of kernels/tree.h, for CUDA's ops and collectives. */
#pragma once

#include "kernels/cuda/fp8.cuh"

/* Of terms [FIRST, FIRST + COUNT), where COUNT divides LKS_LEAVES. */
template <int COUNT, int FIRST = 0>
__device__ inline uint4 add_in_tree(const uint4 *terms) {
    if constexpr (COUNT == 1) {
        return terms[FIRST];
    } else {
        constexpr uint32_t ONES = 0x3F803F80;
        uint4 a = add_in_tree<COUNT / 2, FIRST>(terms);
        uint4 b = add_in_tree<COUNT / 2, FIRST + COUNT / 2>(terms);
        return {multiply_pair(a.x, ONES, b.x), multiply_pair(a.y, ONES, b.y),
                multiply_pair(a.z, ONES, b.z), multiply_pair(a.w, ONES, b.w)};
    }
}
