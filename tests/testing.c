#include "tests/testing.h"

#include "kernels/random.h"

uint64_t random_bits(test_random *random) {
    return lks_random(lks_random_mix(random->key), random->index++);
}

int random_below(test_random *random, int bound) {
    return (int)(random_bits(random) % (uint64_t)bound);
}

float random_between(test_random *random, float low, float high) {
    return low + (high - low) * (float)(random_bits(random) >> 40) * 0x1p-24f;
}
