/* cmocka, and what the C tests share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define TEST(name) static void name(__attribute__((unused)) void **state)

enum {
    EXIT_SKIPPED = 77
};

/* A seeded stream of random numbers. */
typedef struct {
    uint64_t key, index;
} test_random;

uint64_t random_bits(test_random *random);
int random_below(test_random *random, int bound);
float random_between(test_random *random, float low, float high);
