/* What the command line can say. One table of flags gives their parsing, their ranges, the commands
 * that take them and their help: a new flag is a field here and a row in options.c. */
#pragma once

#include <stddef.h>

#include "base/array.h"
#include "launcher/api/api.h"
#include "launcher/model.h"
#include "rank/settings.h"

/* Commands as bits, so that a flag can name several. */
enum {
    LKS_FOR_RUN = 1 << 0,
    LKS_FOR_CONVERT = 1 << 1,
    LKS_FOR_INSPECT = 1 << 2,
    LKS_FOR_CHECK = 1 << 3,
    LKS_FOR_MERGE = 1 << 4,
    LKS_FOR_BENCH = 1 << 5,
    LKS_FOR_PLAN = 1 << 6,
    LKS_FOR_SERVE = 1 << 7,
};

enum {
    LKS_MOST_PLANNED_GPUS = 4096
};

typedef enum {
    LKS_LOAD_AUTO,
    LKS_LOAD_DUMMY,
} lks_load_format;

typedef enum {
    LKS_PROGRESS_AUTO,
    LKS_PROGRESS_LIVE,
    LKS_PROGRESS_LOG,
    LKS_PROGRESS_OFF,
} lks_progress_style;

/* Part `index` of `count`, from 0. */
typedef struct {
    int index, count;
} lks_batch_part;

/* Strings point into argv, and are NULL when their flag was not given. */
typedef struct {
    lks_arguments operands; /* the words that are not flags, in order */
    const char *input, *output;

    const char *model, *tokenizer;
    lks_load_format load_format;
    lks_method quantization;
    int dtype; /* every choice means BF16 */
    lks_arguments lora_modules;
    int max_lora_rank;
    bool enable_lora; /* as vLLM needs; it changes nothing */
    lks_settings settings;

    /* Defaults for requests that lack them. Each number is -1 when its flag was not given. */
    long long seed;
    int max_tokens;
    double temperature;
    const char *chat_template;
    const char *media_path, *processor_settings;

    bool overwrite;
    lks_batch_part shard;
    lks_progress_style progress;
    long long max_failures;           /* -1 for no limit */
    double time_limit, drain_timeout; /* seconds; a time limit of 0 is none */

    const char *host, *url_file, *api_key, *served_model_name;
    int port, max_open_requests;

    int input_len, output_len, num_prompts, batch_size; /* 0 takes the benchmark's default */
    double request_rate;                                /* a second; 0 times whole batches */
    int hidden_size, num_experts, experts_per_token;
    lks_quantisation epilogue;
    bool floors;
    const char *json;

    const char *gpu;
    int gpus; /* 0 for as many as the layout flags need */

    bool verify;
    bool dry_run;
} lks_options;

typedef enum {
    LKS_FLAG_SWITCH, /* bool: --name, --no-name or --name=false */
    LKS_FLAG_TEXT,   /* const char * */
    LKS_FLAG_CHOICE, /* an enum or int: the index of the word among the '|'-separated `value` */
    LKS_FLAG_WHOLE,  /* int or long long; k, m and g multiply by 1000, and K, M and G by 1024 */
    LKS_FLAG_REAL,   /* double */
    LKS_FLAG_PART,   /* lks_batch_part, written K/N; N/N is 0/N, so K may count from 0 or from 1 */
    LKS_FLAG_PAIRS,  /* lks_arguments: the value, and the words after it that have a '=' and are no
                      * flags
                      */
} lks_flag_kind;

typedef struct {
    const char *names[3]; /* with their dashes; messages use the first */
    const char *value;    /* what help shows after the name */
    const char *help;
    unsigned commands, required_by; /* LKS_FOR_* bits */
    lks_flag_kind kind;
    size_t offset, bytes; /* of the field in lks_options */
    double least, most;   /* for numbers */
} lks_flag;

/* The table, in the order of the help. A row without names ends it. */
extern const lks_flag lks_flags[];

lks_options lks_default_options(void);

/* What the flags say about the model, for a command that runs it. */
lks_model_options lks_options_for_model(const lks_options *options);

/* What they say about requests. The clock is now, or 0 under --deterministic. */
lks_api_settings lks_options_for_api(const lks_options *options);
