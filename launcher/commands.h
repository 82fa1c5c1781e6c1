/* The program's commands. Each is a file in this folder, a line here and a row in main.c. It prints
 * its own messages and returns the exit status. */
#pragma once

#include "launcher/options.h"

enum {
    LKS_EXIT_DONE = 0,
    LKS_EXIT_FAILED = 1,   /* a fault in mid-run, or a finding such as a bad line or damage */
    LKS_EXIT_REFUSED = 2,  /* before starting: flags, model, layout, memory */
    LKS_EXIT_STOPPED = 75, /* early, on purpose; the same command goes on from there */
};

int lks_command_run(const lks_options *options);
int lks_command_serve(const lks_options *options);
int lks_command_check(const lks_options *options);
int lks_command_plan(const lks_options *options);
int lks_command_merge(const lks_options *options);
int lks_command_convert(const lks_options *options);
int lks_command_inspect(const lks_options *options);
int lks_command_bench(const lks_options *options);
