/* `lockstep run` or `serve` on a CPU whose ops do nothing, but for drawing tokens at random. What
 * is left is rank 0's own work. The linker sends the opening of the device here. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "kernels/random.h"
#include "launcher/command_line.h"
#include "launcher/commands.h"

const char lks_commit[] = "no model";

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
lks_device *__real_lks_cpu_open(int threads);
lks_device *__wrap_lks_cpu_open(int threads);
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void draw(lks_device *device, const lks_sample_args *args) {
    (void)device;
    for (int row = 0; row < args->count; row++) {
        args->samples[row].token =
            (int32_t)(lks_random(args->rows[row].noise_key, 0) % args->vocabulary);
    }
}

static void idle(void) {
}

static void swallow(int number) {
    (void)number;
}

lks_device *__wrap_lks_cpu_open(int threads) {
    signal(SIGUSR1, swallow); /* as a GPU's libraries may */
    signal(SIGTERM, swallow);
    signal(SIGINT, swallow);
    static lks_ops ops;
    void (*nothing)(void) = idle;
    for (size_t at = 0; at < sizeof ops; at += sizeof nothing) {
        memcpy((char *)&ops + at, (const void *)&nothing, sizeof nothing);
    }
    ops.sample = draw;
    lks_device *device = __real_lks_cpu_open(threads);
    device->ops = &ops;
    return device;
}

int main(int count, char **words) {
    static const lks_command commands[] = {
        {"run", "", "", LKS_FOR_RUN, 0, 0, lks_command_run},
        {"serve", "", "", LKS_FOR_SERVE, 0, 0, lks_command_serve},
    };
    const lks_command *command = &commands[count > 1 && strcmp(words[1], "serve") == 0];
    lks_options options;
    lks_error error;
    if (!lks_command_line_parse(command, count - 2, words + 2, &options, &error)) {
        lks_log("%s", error.message);
        return LKS_EXIT_REFUSED;
    }
    options.settings.device = LKS_DEVICE_CPU;
    int status = command->execute(&options);
    free(options.operands.items);
    return status;
}
