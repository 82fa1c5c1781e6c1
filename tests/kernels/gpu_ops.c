/* The ops' cases on the first GPU, with its own kernels and then with the portable ones.
 *
 *     gpu_ops [--small] [SUITE]
 *
 * --small leaves out the costly shapes, for compute-sanitizer. The suites are named in the output.
 * A fault on the device ends the run, so run the suites one by one to see past it. */
#include "tests/kernels/ops/harness.h"

#include <stdio.h>

int main(int argc, char **argv) {
    lks_error error;
    if (lks_cuda_count(&error) == 0) {
        printf("skipped: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    bool small = argc > 1 && strcmp(argv[1], "--small") == 0;
    const char *only = argv[1 + small];
    int failures = 0;
    for (int portable = 0; portable < 2; portable++) {
        op_test test = {.device = lks_cuda_open(0, portable, &error),
                        .title = portable ? "portable" : "tuned",
                        .large = !small};
        if (!test.device) {
            printf("FAILED: %s\n", error.message);
            return 1;
        }
        bool found = run_op_cases(&test, only);
        test.device->runtime->close(test.device);
        if (!found) {
            printf("there is no suite named %s\n", only);
            return 2;
        }
        failures += test.failures;
    }
    printf("%d cases failed\n", failures);
    return failures > 0;
}
