#include "launcher/options.h"

#include <limits.h>
#include <time.h>

#define FIELD(flag_kind, field)                                                                    \
    .kind = (flag_kind), .offset = offsetof(lks_options, field),                                   \
    .bytes = sizeof(((lks_options *)0)->field)

#define SWITCH(field) FIELD(LKS_FLAG_SWITCH, field)
#define TEXT(field) FIELD(LKS_FLAG_TEXT, field)
#define CHOICE(field) FIELD(LKS_FLAG_CHOICE, field)
#define PAIRS(field) FIELD(LKS_FLAG_PAIRS, field)
#define PART(field) FIELD(LKS_FLAG_PART, field)
#define WHOLE(field, low, high) FIELD(LKS_FLAG_WHOLE, field), .least = (low), .most = (high)
#define REAL(field, low, high) FIELD(LKS_FLAG_REAL, field), .least = (low), .most = (high)

enum {
    RUN = LKS_FOR_RUN,
    SERVE = LKS_FOR_SERVE,
    BENCH = LKS_FOR_BENCH,
    PLAN = LKS_FOR_PLAN,
    ENGINE = LKS_FOR_RUN | LKS_FOR_SERVE | LKS_FOR_BENCH | LKS_FOR_PLAN,
    BATCHES = LKS_FOR_RUN | LKS_FOR_CHECK,
    REQUESTS = BATCHES | LKS_FOR_SERVE,
    WRITERS = LKS_FOR_RUN | LKS_FOR_CONVERT | LKS_FOR_MERGE,

    MOST_RANKS = 1 << 16,
    MOST_TOKENS = 1 << 30,
    YEAR = 365 * 24 * 3600,
};

/* clang-format off */
const lks_flag lks_flags[] = {
    {{"--model"}, "M", "an HDF5 file, a checkpoint folder, or a hub name in the local cache",
     ENGINE | REQUESTS, .required_by = REQUESTS | PLAN, TEXT(model)},
    {{"--input-file", "-i", "--input"}, "IN", "the requests; - is standard input",
     BATCHES, .required_by = BATCHES, TEXT(input)},
    {{"--output-file", "-o", "--output"}, "OUT", "the file to write",
     WRITERS, .required_by = WRITERS, TEXT(output)},

    {{"--load-format"}, "auto|dummy", "dummy makes seeded random weights from config.json",
     ENGINE | REQUESTS | LKS_FOR_CONVERT, CHOICE(load_format)},
    {{"--quantization", "-q"}, "auto|modelopt|fp8|awq|mxfp4|nvfp4|compressed-tensors",
     "fp8 quantises a BF16 model; dummy weights take any",
     ENGINE | REQUESTS | LKS_FOR_CONVERT, CHOICE(quantization)},
    {{"--tokenizer"}, "DIR", "take the tokenizer and chat template from this folder",
     ENGINE | REQUESTS | LKS_FOR_CONVERT, TEXT(tokenizer)},
    {{"--dtype"}, "auto|bfloat16", "the type of activations",
     ENGINE | LKS_FOR_CONVERT, CHOICE(dtype)},

    {{"--lora-modules"}, "NAME=DIR ...", "PEFT adapters; a request picks one with \"model\": NAME",
     ENGINE | REQUESTS, PAIRS(lora_modules)},
    {{"--max-lora-rank"}, "N", "refuse adapters of a higher rank (default: 128)",
     ENGINE | REQUESTS, WHOLE(max_lora_rank, 1, LKS_MAX_ADAPTER_RANK)},
    {{"--enable-lora"}, NULL, "accepted as in vLLM; --lora-modules is enough",
     ENGINE | REQUESTS, SWITCH(enable_lora)},

    {{"--tp", "-tp", "--tensor-parallel-size"}, "N",
     "ranks that share one copy of the model (default: those of a node)",
     ENGINE, WHOLE(settings.tp, 1, MOST_RANKS)},
    {{"--dp", "-dp", "--data-parallel-size"}, "N", "copies of the model (default: ranks / tp)",
     ENGINE, WHOLE(settings.dp, 1, MOST_RANKS)},
    {{"--ep"}, "N", "deal one copy of the experts to N groups of ranks",
     ENGINE, WHOLE(settings.ep, 1, MOST_RANKS)},
    {{"--enable-expert-parallel", "-ep"}, NULL, "--ep with a group for every rank",
     ENGINE, SWITCH(settings.expert_parallel)},

    {{"--device"}, "auto|cpu|cuda", "auto takes a GPU where there is one",
     ENGINE, CHOICE(settings.device)},
    {{"--gpu-memory-utilization"}, "SHARE", "how much of each GPU's memory to use",
     ENGINE, REAL(settings.gpu_memory_utilization, 0.001, 1)},
    {{"--enforce-eager"}, NULL, "launch kernels one by one, without CUDA graphs",
     ENGINE, SWITCH(settings.enforce_eager)},
    {{"--portable-kernels"}, NULL, "use no kernel that needs Hopper",
     ENGINE, SWITCH(settings.portable_kernels)},

    {{"--max-model-len"}, "N", "most tokens in a prompt and its answer (default: the model's)",
     ENGINE | REQUESTS, WHOLE(settings.max_model_len, 1, MOST_TOKENS)},
    {{"--max-num-seqs"}, "N", "most sequences in a step",
     ENGINE, WHOLE(settings.max_num_seqs, 1, 1 << 16)},
    {{"--max-num-batched-tokens"}, "N", "most tokens in a step",
     ENGINE, WHOLE(settings.max_num_batched_tokens, 1, 1 << 20)},
    {{"--enable-prefix-caching"}, NULL, "compute a prefix that prompts share once",
     ENGINE, SWITCH(settings.prefix_caching)},
    {{"--async-scheduling"}, NULL, "plan the next step while one runs",
     ENGINE, SWITCH(settings.async_scheduling)},

    {{"--kv-cache-dtype"}, "auto|bfloat16|fp8|fp8-e4m3|nvfp4", "the type of cached keys and values",
     ENGINE, CHOICE(settings.kv_cache_dtype)},
    {{"--kv-cache-tokens"}, "N", "a fixed cache capacity (default: what memory allows)",
     ENGINE, WHOLE(settings.kv_cache_tokens, 1, INT_MAX)},
    {{"--swap-space"}, "GiB", "host memory for each rank's preempted sequences",
     ENGINE, REAL(settings.swap_space, 0, 1 << 20)},

    {{"--allreduce"}, "auto|one-shot|two-shot|library", "auto chooses by message size",
     ENGINE, CHOICE(settings.collectives.allreduce)},
    {{"--fuse-allreduce"}, NULL, "add the residual and normalise inside the allreduce",
     ENGINE, SWITCH(settings.collectives.fuse_allreduce)},
    {{"--fuse-quantization"}, NULL, "quantise to FP8 inside that norm",
     ENGINE, SWITCH(settings.collectives.fuse_quantisation)},
    {{"--one-shot-limit"}, "BYTES", "the largest one-shot allreduce, such as 256K",
     ENGINE, WHOLE(settings.collectives.one_shot_limit, 1, 1 << 30)},
    {{"--two-shot-limit"}, "BYTES", "the largest two-shot allreduce, such as 8M",
     ENGINE, WHOLE(settings.collectives.two_shot_limit, 1, 1 << 30)},
    {{"--all2all"}, "auto|peer|library", "auto takes peer memory where the ranks have it",
     ENGINE, CHOICE(settings.collectives.all2all)},
    {{"--stall-timeout"}, "SECONDS", "how long a rank may be stopped or hung before the job ends",
     ENGINE, REAL(settings.collectives.stall_timeout, 0.001, YEAR)},

    {{"--seed"}, "N", "the seed for requests without one",
     REQUESTS | BENCH, WHOLE(seed, 0, (double)LLONG_MAX)},
    {{"--max-tokens"}, "N", "max_tokens for requests without it",
     REQUESTS, WHOLE(max_tokens, 1, MOST_TOKENS)},
    {{"--temperature"}, "T", "the temperature for requests without one",
     REQUESTS | BENCH, REAL(temperature, 0, 1000)},
    {{"--deterministic"}, NULL, "the same bytes whatever the batch, the limits and the layout",
     ENGINE | REQUESTS, SWITCH(settings.deterministic)},
    {{"--chat-template"}, "FILE", "a Jinja template to use in place of the model's",
     REQUESTS, TEXT(chat_template)},

    {{"--allowed-local-media-path"}, "DIR", "the folder whose images file:// URLs may name",
     REQUESTS, TEXT(media_path)},
    {{"--mm-processor-kwargs"}, "JSON", "limits on an image's area, as {\"max_pixels\": 1048576}",
     ENGINE | REQUESTS, TEXT(processor_settings)},
    {{"--mm-encoder-tp-mode"}, "weights|data", "ranks split the image encoder, or the images",
     ENGINE, CHOICE(settings.tower_split)},

    {{"--overwrite"}, NULL, "replace what is at OUT, and keep none of it",
     WRITERS, SWITCH(overwrite)},
    {{"--dry-run"}, NULL, "only convert the model if need be, and check the batch; needs no GPU",
     RUN, SWITCH(dry_run)},
    {{"--shard"}, "K/N", "take every Nth request, from the Kth; K runs from 0 or from 1",
     BATCHES, PART(shard)},
    {{"--progress"}, "auto|live|log|off", "one line redrawn, or whole lines; auto looks for a tty",
     RUN, CHOICE(progress)},
    {{"--max-failures"}, "N", "end the job when more requests than this have failed",
     RUN, WHOLE(max_failures, 0, (double)LLONG_MAX)},
    {{"--time-limit"}, "SECONDS", "save and exit with status 75 within this time",
     RUN, REAL(time_limit, 0.001, YEAR)},
    {{"--drain-timeout"}, "SECONDS", "how long running requests may take to finish at a stop",
     RUN | SERVE, REAL(drain_timeout, 0, YEAR)},

    {{"--host"}, "HOST", "the address to listen on; 0.0.0.0 is all", SERVE, TEXT(host)},
    {{"--port"}, "P", "the port; 0 takes a free one", SERVE, WHOLE(port, 0, 65535)},
    {{"--url-file"}, "FILE", "write the server's address here once it is ready",
     SERVE, TEXT(url_file)},
    {{"--api-key"}, "KEY", "what clients must send; $LOCKSTEP_API_KEY keeps it out of ps",
     SERVE, TEXT(api_key)},
    {{"--served-model-name"}, "NAME", "what responses call the model, in place of M",
     REQUESTS, TEXT(served_model_name)},
    {{"--max-open-requests"}, "N", "most requests that run or wait; further ones get 429",
     SERVE, WHOLE(max_open_requests, 1, 1 << 20)},

    {{"--input-len"}, "N", "tokens in each prompt",
     BENCH | PLAN, WHOLE(input_len, 1, MOST_TOKENS)},
    {{"--output-len"}, "N", "tokens in each answer",
     BENCH | PLAN, WHOLE(output_len, 1, MOST_TOKENS)},
    {{"--num-prompts"}, "N", "requests in all", BENCH, WHOLE(num_prompts, 1, 1 << 24)},
    {{"--batch-size"}, "N", "requests that run together", BENCH, WHOLE(batch_size, 1, 1 << 16)},
    {{"--request-rate"}, "R", "requests a second, arriving at random; inf sends all at once",
     BENCH, REAL(request_rate, 0.001, INFINITY)},
    {{"--hidden-size"}, "N", "values in each token of a collective",
     BENCH, WHOLE(hidden_size, 1, 1 << 16)},
    {{"--num-experts"}, "N", "experts that All2All routes among",
     BENCH, WHOLE(num_experts, 1, LKS_MAX_EXPERTS)},
    {{"--experts-per-token"}, "N", "experts that All2All takes each token to",
     BENCH, WHOLE(experts_per_token, 1, LKS_MAX_TOP_K)},
    {{"--epilogue"}, "norm|fp8|fp8-token|fp8-group", "what follows the allreduce",
     BENCH, CHOICE(epilogue)},
    {{"--floors"}, NULL, "first measure the device's ceilings, to give the floor's share",
     BENCH, SWITCH(floors)},
    {{"--profile"}, "FILE", "write a timeline of every rank's steps, for Perfetto",
     RUN | SERVE | BENCH, TEXT(settings.profile)},
    {{"--trace-dir"}, "DIR", "write the ops' shapes as a FlashInfer-Bench trace set",
     RUN | SERVE | BENCH, TEXT(settings.trace_dir)},
    {{"--apply"}, "DIR", "run that trace set's faster kernels; this runs its code",
     RUN | SERVE | BENCH, TEXT(settings.apply)},
    {{"--apply-if-slower"}, NULL, "apply right kernels even where the built-in op is faster",
     RUN | SERVE | BENCH, SWITCH(settings.apply_if_slower)},
    {{"--json"}, "FILE", "also write the figures to this file", BENCH | PLAN, TEXT(json)},

    {{"--gpu"}, "CARD", "h100, h200, b200, a100-80gb, a100-40gb or l40s",
     PLAN, .required_by = PLAN, TEXT(gpu)},
    {{"--gpus"}, "N", "how many of them (default: as many as the layout flags need)",
     PLAN, WHOLE(gpus, 1, LKS_MOST_PLANNED_GPUS)},

    {{"--verify"}, NULL, "read every checksum, and exit with status 1 on damage",
     LKS_FOR_INSPECT, SWITCH(verify)},

    {.names = {NULL}},
};
/* clang-format on */

lks_options lks_default_options(void) {
    return (lks_options){
        .settings = lks_default_settings(),
        .max_lora_rank = LKS_MAX_ADAPTER_RANK,
        .seed = -1,
        .max_tokens = -1,
        .temperature = -1,
        .shard = {.count = 1},
        .max_failures = -1,
        .drain_timeout = 30,
        .host = "127.0.0.1",
        .port = 8000,
        .floors = true,
        .max_open_requests = 8192,
    };
}

lks_model_options lks_options_for_model(const lks_options *options) {
    return (lks_model_options){
        .model = options->model,
        .weights = options->load_format == LKS_LOAD_DUMMY ? LKS_WEIGHTS_DUMMY : LKS_WEIGHTS_STORED,
        .tokenizer = options->tokenizer,
        .quantization = options->quantization,
        .adapters = options->lora_modules,
        .max_lora_rank = options->max_lora_rank,
        .processor_settings = options->processor_settings,
    };
}

lks_api_settings lks_options_for_api(const lks_options *options) {
    return (lks_api_settings){
        .model_name = options->served_model_name ? options->served_model_name : options->model,
        .chat_template_path = options->chat_template,
        .media_path = options->media_path,
        .max_model_len = options->settings.max_model_len,
        .deterministic = options->settings.deterministic,
        .clock = options->settings.deterministic ? 0 : time(NULL),
        .seed = options->seed < 0 ? 0 : (uint64_t)options->seed,
        .max_tokens = options->max_tokens < 0 ? 0 : options->max_tokens,
        .temperature = options->temperature,
    };
}
