/* lockstep run: answers a batch. */
#include "launcher/batch/job.h"
#include "launcher/commands.h"

int lks_command_run(const lks_options *options) {
    return options->dry_run ? lks_command_check(options) : lks_service_run(&lks_batch_job, options);
}
