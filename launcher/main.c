/* Finds the command, reads its flags and runs it. Nothing here starts MPI. */
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/nearest.h"
#include "launcher/command_line.h"
#include "launcher/commands.h"

/* Name, usage, summary, bit, least and most operands, function. A row without a name ends it. */
static const lks_command commands[] = {
    {"run", "--model M -i IN -o OUT", "Answers a batch, alone or under mpirun or srun", LKS_FOR_RUN,
     0, 0, lks_command_run},
    {"serve", "--model M [--port P]", "Answers OpenAI's HTTP API with the same engine",
     LKS_FOR_SERVE, 0, 0, lks_command_serve},
    {"check", "--model M -i IN", "Checks and counts a batch, with no GPU and no weights",
     LKS_FOR_CHECK, 0, 0, lks_command_check},
    {"plan", "--model M --gpu CARD --gpus N", "Lists the layouts that fit, from a config alone",
     LKS_FOR_PLAN, 0, 0, lks_command_plan},
    {"merge", "-o OUT PART...", "Joins the results of --shard runs, in input order", LKS_FOR_MERGE,
     1, INT_MAX, lks_command_merge},
    {"convert", "DIR -o M.h5 [flags]", "write a checkpoint, or dummy weights, as one HDF5 file",
     LKS_FOR_CONVERT, 1, 1, lks_command_convert},
    {"inspect", "M.h5 [--verify]", "describe a model file, and check it", LKS_FOR_INSPECT, 1, 1,
     lks_command_inspect},
    {"bench", "NAME [flags]",
     "time ceilings, latency, throughput, kernels, encoder, allreduce or all2all", LKS_FOR_BENCH, 1,
     1, lks_command_bench},
    {.name = NULL},
};

/* Whether this process prints what every rank of a launched job would say alike. */
static bool is_first_rank(void) {
    static const char *const variables[] = {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"};
    for (size_t i = 0; i < LKS_LENGTH(variables); i++) {
        const char *rank = getenv(variables[i]);
        if (rank) {
            return strcmp(rank, "0") == 0;
        }
    }
    return true;
}

static int refuse(const lks_error *error) {
    if (is_first_rank()) {
        lks_log("%s", error->message);
    } else {
        lks_sleep(2); /* the first rank to fail ends the job, which could cut rank 0 short */
    }
    return LKS_EXIT_REFUSED;
}

static void explain_program(FILE *stream) {
    fprintf(stream, "lockstep answers a file of LLM requests on the GPUs of a cluster job.\n\n"
                    "usage: [mpirun -np N] lockstep COMMAND [flags]\n\n");
    for (const lks_command *command = commands; command->name; command++) {
        fprintf(stream, "  %-10s%s\n", command->name, command->summary);
    }
    fprintf(stream, "\n`lockstep COMMAND --help` lists a command's flags, and `lockstep --version` "
                    "gives the version.\n");
}

static const lks_command *find_command(const char *name, lks_error *error) {
    lks_nearest nearest = {.typed = name};
    for (const lks_command *command = commands; command->name; command++) {
        if (strcmp(name, command->name) == 0) {
            return command;
        }
        lks_nearest_offer(&nearest, command->name);
    }
    if (nearest.best) {
        lks_error_set(error, "unknown command '%s'; did you mean %s?", name, nearest.best);
    } else {
        lks_error_set(error, "unknown command '%s'; `lockstep --help` lists the commands", name);
    }
    return NULL;
}

static bool has_word(int count, char **words, const char *word) {
    for (int i = 1; i < count && strcmp(words[i], "--") != 0; i++) {
        if (strcmp(words[i], word) == 0) {
            return true;
        }
    }
    return false;
}

/* `name` may be a command's, anything else, or NULL. */
static void explain(const char *name) {
    const lks_command *command = name ? find_command(name, &(lks_error){{0}}) : NULL;
    if (command) {
        lks_command_line_explain(command);
    } else {
        explain_program(stdout);
    }
}

int main(int count, char **words) {
    signal(SIGXFSZ, SIG_IGN); /* a write past the size limit then fails as on a full disk */
    if (count < 2) {
        if (is_first_rank()) {
            explain_program(stderr);
        }
        return refuse(&(lks_error){"a command is missing"});
    }
    bool help_command = strcmp(words[1], "help") == 0;
    if (help_command || has_word(count, words, "--help") || has_word(count, words, "-h")) {
        if (is_first_rank()) {
            explain(words[1 + help_command]);
        }
        return LKS_EXIT_DONE;
    }
    if (has_word(count, words, "--version")) {
        if (is_first_rank()) {
            printf("lockstep %s\n", LKS_VERSION);
        }
        return LKS_EXIT_DONE;
    }
    lks_error error;
    lks_options options = {0};
    const lks_command *command = find_command(words[1], &error);
    bool ok = command && lks_command_line_parse(command, count - 2, words + 2, &options, &error);
    int status = ok ? command->execute(&options) : refuse(&error);
    free(options.operands.items);
    free(options.lora_modules.items);
    return status;
}
