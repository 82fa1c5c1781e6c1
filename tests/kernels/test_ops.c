/* The ops' cases on the CPU, for each instruction set that this processor has.
 * `test_ops [--large] [SUITE]`: --large adds the shapes that gpu_ops runs. */
#include "tests/kernels/ops/harness.h"

#include "kernels/cpu/cpu.h"

typedef struct {
    bool large;
    const char *only;
} choice;

static void run_with(const lks_simd *simd, const choice *chosen) {
    if (!simd) {
        skip();
        return;
    }
    op_test test = {
        .device = lks_cpu_open_with(2, simd), .title = simd->name, .large = chosen->large};
    bool found = run_op_cases(&test, chosen->only);
    test.device->runtime->close(test.device);
    assert_true(found);
    assert_int_equal(test.failures, 0);
}

TEST(avx512) {
    run_with(lks_simd_avx512(), *state);
}

TEST(avx2) {
    run_with(lks_simd_avx2(), *state);
}

TEST(portable) {
    run_with(lks_simd_portable(), *state);
}

int main(int argc, char **argv) {
    bool large = argc > 1 && strcmp(argv[1], "--large") == 0;
    choice chosen = {.large = large, .only = argv[1 + large]};
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(avx512, &chosen),
        cmocka_unit_test_prestate(avx2, &chosen),
        cmocka_unit_test_prestate(portable, &chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
